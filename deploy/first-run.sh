#!/bin/sh
# What `make run` does when no model is named: serves the best one that suits this machine.
# Usage: first-run.sh BATON [OPTION]...
set -eu

baton=$1
shift
card_mib=0
if "$baton" --version | grep -q 'CUDA for'; then
    card_mib=$(nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits 2>/dev/null | grep -x '[0-9][0-9]*' |
        sort -n | head -n 1)
fi

if [ "${card_mib:-0}" -ge 30000 ]; then
    model=hf:unsloth/Qwen3.6-35B-A3B-MTP-GGUF:Qwen3.6-35B-A3B-MXFP4_MOE.gguf
    echo "Choosing Qwen3.6-35B-A3B, a download of 22 GB. MODEL=... names another."
else
    model=hf:unsloth/Qwen3.5-0.8B-GGUF:Q8_0
    echo "No GPU here can hold Qwen3.6-35B-A3B. Choosing Qwen3.5-0.8B, a download of 0.8 GB. MODEL=... names another."
fi

if ! path=$("$baton" pull --cached "$model"); then
    path=$(dirname "$0")/../tests/tiny/tiny.gguf
    echo "That model could not be downloaded. Serving the bundled test model instead. It is a 10 MB toy that knows"
    echo "only a few commands, such as 'Tell a story.', 'Say: TEXT' and 'Count from 1 to 20.'"
fi
exec "$baton" serve -m "$path" "$@"
