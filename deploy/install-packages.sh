#!/bin/sh
# Installs what building Baton needs (packages.txt), and any further packages named, if they are missing.
set -eu

packages="$(cat "$(dirname "$0")/packages.txt") $*"
if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu. If the build fails, install what stands for these:" "$(echo "$packages" | xargs)"
    exit 0
fi

set --
for package in $packages; do
    dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed || set -- "$@" "$package"
done
[ $# -gt 0 ] || exit 0

echo "Installing $*"
sudo=sudo
[ "$(id -u)" != 0 ] || sudo=
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
