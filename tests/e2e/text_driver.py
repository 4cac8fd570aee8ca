"""Talks to tests/tools/text_driver.c, which `make test-e2e` builds beside the binary."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Ask = Callable[..., Any]


@contextmanager
def text_driver(driver: Path, *arguments: str | Path) -> Iterator[Ask]:
    """Gives a function that sends its keyword arguments as one request, and returns the reply."""
    with subprocess.Popen([driver, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(**request: Any) -> Any:
            assert process.stdin and process.stdout
            process.stdin.write(json.dumps(request, ensure_ascii=False).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield ask
    assert process.returncode == 0
