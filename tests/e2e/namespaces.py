"""Hosts, wires and host names that exist only for one test. They need root, or the capabilities of one."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

CLONE_NEWNET = 0x40000000
OWN_NAMESPACE = "/proc/thread-self/ns/net"
NOBODY = "02:00:00:00:00:99"  # a hardware address that no interface has

libc = ctypes.CDLL(None, use_errno=True)


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


class Host:
    """A network namespace. The sockets and the processes that this thread makes `with host.entered()` are in it."""

    def __init__(self, cleanup: ExitStack) -> None:
        if not shutil.which("ip"):
            pytest.skip("needs `ip`, from iproute2")
        with self._returning():
            if libc.unshare(CLONE_NEWNET) != 0:
                pytest.skip(f"may not make a network namespace: {os.strerror(ctypes.get_errno())}")
            self.descriptor = os.open(OWN_NAMESPACE, os.O_RDONLY)
            cleanup.callback(os.close, self.descriptor)
            ip("link set lo up")

    @staticmethod
    @contextmanager
    def _returning() -> Iterator[None]:
        with open(OWN_NAMESPACE) as home:
            try:
                yield
            finally:
                if not os.path.samestat(os.fstat(home.fileno()), os.stat(OWN_NAMESPACE)):
                    assert libc.setns(home.fileno(), CLONE_NEWNET) == 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self._returning():
            assert libc.setns(self.descriptor, CLONE_NEWNET) == 0
            yield


@dataclass
class Wire:
    """A link between two hosts, with a subnet of its own."""

    number: int
    hosts: tuple[Host, Host]

    def __post_init__(self) -> None:
        with self.hosts[0].entered():
            far = f"/proc/{os.getpid()}/fd/{self.hosts[1].descriptor}"
            ip(f"link add wire{self.number} type veth peer name wire{self.number} netns {far}")
        self._at_both_ends("address add {own}/30 dev {device}")
        self._at_both_ends("link set {device} up")

    def address(self, host: Host) -> str:
        return f"192.0.2.{4 * self.number + 1 + self.hosts.index(host)}"

    def cut(self) -> None:
        """Packets still leave, but for nobody, so neither end is told of anything."""
        self._at_both_ends(f"neighbour replace {{other}} dev {{device}} lladdr {NOBODY} nud permanent")

    def heal(self) -> None:
        self._at_both_ends("neighbour delete {other} dev {device}")

    def _at_both_ends(self, command: str) -> None:
        for host, other in (self.hosts, self.hosts[::-1]):
            with host.entered():
                ip(command.format(device=f"wire{self.number}", own=self.address(host), other=self.address(other)))
