"""Real baton processes for tests.

    store = cluster.store()
    node = cluster.node("--slots", 2, stores=[store], name="a")
    router = cluster.router(nodes=[node], stores=[store])
    reply = router.client.chat.completions.create(model="any", messages=[...])
    node.kill(); node.start()

A daemon listens when it is handed back, and keeps its address and its log over a restart.
"""

import http.client
import json
import os
import random
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import openai

ROOT = Path(__file__).resolve().parents[2]
TINY_MODEL = ROOT / "tests/tiny/tiny.gguf"
HOST = "127.0.0.1"
PATIENCE_S = 120.0  # far above any real wait, so that a loaded machine fails no test
SANITIZER_REPORT = re.compile(r"(ERROR|WARNING): \w+Sanitizer|: runtime error: ")

T = TypeVar("T")
_ports_given: set[int] = set()


def free_port() -> int:
    """A port below the ephemeral range, so that no outgoing connection takes it while its daemon restarts."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def wait_until(condition: Callable[[], T], what: str, timeout_s: float = PATIENCE_S) -> T:
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """The caller's own BATON_* settings must not reach the processes under test."""
    return {name: value for name, value in os.environ.items() if not name.startswith("BATON_")} | dict(extra or {})


def tool_path(binary: Path, name: str) -> Path:
    """A program of tests/tools, from the same build as the binary."""
    path = binary.parent / "tests/tools" / name
    assert path.exists(), f"{path} is missing: `make test-e2e` builds it"
    return path


class Daemon:
    def __init__(self, command: list[str], port: int, log_path: Path, env: Mapping[str, str] | None) -> None:
        self.command, self.port, self.log_path, self.env = command, port, log_path, env
        self.name = log_path.stem
        self.start(wait=False)

    @property
    def url(self) -> str:
        return f"tcp://{HOST}:{self.port}"

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def start(self, wait: bool = True) -> None:
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment(self.env)
            )
        self.killed = False
        if wait:
            self.wait_ready()

    def wait_for(self, condition: Callable[[], T], what: str) -> T:
        """Like wait_until, but fails at once if the daemon ends."""

        def check() -> T:
            running, result = self.running, condition()
            assert result or running, f"{self.name} ended with status {self.process.returncode}:\n{self.log}"
            return result

        return wait_until(check, f"{what} of {self.name}")

    def listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def wait_ready(self) -> None:
        self.wait_for(self.listens, "the port")

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        match = self.wait_for(lambda: re.search(pattern, self.log), f"{pattern!r} in the log")
        assert match
        return match

    def wait_exit(self) -> int:
        """For a daemon that is expected to end by itself, with any status."""
        self.killed = True
        return self.process.wait(PATIENCE_S)

    def stop(self) -> None:
        """SIGTERM, which must give exit status 0."""
        self.process.terminate()
        self.thaw()
        status = self.wait_exit()
        assert status == 0, f"{self.name} ended with status {status}:\n{self.log}"

    def kill(self) -> None:
        self.process.kill()
        self.wait_exit()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


class Router(Daemon):
    """`baton router`, or `baton serve`. It is ready when /health is 200."""

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @cached_property
    def client(self) -> "openai.OpenAI":
        """The official client. For another key: client.with_options(api_key=...)."""
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=600)

    def request(self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Response:
        """Plain HTTP, which does not raise on an error status. A body that is not bytes is sent as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_S)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json", **(headers or {})})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def healthy(self) -> bool:
        try:
            return self.request("GET", "/health").status == 200
        except ConnectionError:
            return False

    def wait_ready(self) -> None:
        self.wait_for(self.healthy, "a good /health")


D = TypeVar("D", bound=Daemon)
Peers = Iterable[Daemon | str]


def repeated(option: str, peers: Peers) -> list[str]:
    return [word for peer in peers for word in (option, peer if isinstance(peer, str) else peer.url)]


def restart(*daemons: Daemon) -> None:
    """Stops them all, the last first, and then starts them in order."""
    for daemon in reversed(daemons):
        daemon.stop()
    for daemon in daemons:
        daemon.start()


class Cluster:
    """Starts daemons, each with any further options given. With wait=False, call wait_ready() or wait_exit()."""

    def __init__(self, binary: Path, model: str, device: str, directory: Path) -> None:
        self.binary, self.model, self.device, self.directory = binary, model, device, directory
        self.daemons: list[Daemon] = []
        self.wrapper: list[str] = []  # a command that the next daemons are started through, and that becomes them

    def run(
        self, *arguments: object, status: int | None = 0, env: Mapping[str, str] | None = None, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command to its end. It must exit with `status`; None takes any but 0 and a crash."""
        result = subprocess.run(
            [self.binary, *map(str, arguments)],
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment(env),
            timeout=600,
        )
        expected = result.returncode > 0 if status is None else result.returncode == status
        assert expected and not SANITIZER_REPORT.search(result.stderr), f"status {result.returncode}:\n{result.stderr}"
        return result

    def report(self, *arguments: object, status: int = 0, env: Mapping[str, str] | None = None) -> Any:
        """What a command prints with --json."""
        return json.loads(self.run(*arguments, "--json", status=status, env=env).stdout)

    def start(
        self,
        kind: type[D],
        name: str,
        arguments: Iterable[object],
        port: int,
        wait: bool = True,
        env: Mapping[str, str] | None = None,
        program: Path | None = None,  # in place of the binary
    ) -> D:
        log_path = self.directory / f"{len(self.daemons)}-{name}.log"
        daemon = kind([*self.wrapper, str(program or self.binary), *map(str, arguments)], port, log_path, env)
        self.daemons.append(daemon)
        if wait:
            daemon.wait_ready()
        return daemon

    def store(self, *options: object, directory: Path | None = None, port: int = 0, wait: bool = True) -> Daemon:
        """Stores that are given the same directory, one after the other, hold the same data."""
        port = port or free_port()
        directory = directory or self.directory / f"store-{port}"
        arguments = ["store", "--listen", f"tcp://{HOST}:{port}", "--dir", directory, *options]
        return self.start(Daemon, "store", arguments, port, wait)

    def node(
        self, *options: object, stores: Peers = (), name: str = "", model: object = "", port: int = 0, wait: bool = True
    ) -> Daemon:
        port = port or free_port()
        name = name or f"node-{len(self.daemons)}"
        arguments = ["node", "-m", model or self.model, "--listen", f"tcp://{HOST}:{port}", "--name", name]
        arguments += ["--device", self.device, *self._sharing(), *repeated("--store", stores), *options]
        return self.start(Daemon, name, arguments, port, wait)

    def fake_node(self, name: str, *arguments: object) -> Daemon:
        """A program of tests/tools that takes a model, a URL and these arguments."""
        port = free_port()
        arguments = (self.model, f"tcp://{HOST}:{port}", *arguments)
        return self.start(Daemon, name, arguments, port, program=tool_path(self.binary, name))

    def router(self, *options: object, nodes: Peers, stores: Peers = (), port: int = 0, wait: bool = True) -> Router:
        port = port or free_port()
        arguments = ["router", "--port", port, *repeated("--node", nodes), *repeated("--store", stores), *options]
        return self.start(Router, "router", arguments, port, wait)

    def serve(self, *options: object, port: int = 0, wait: bool = True, env: Mapping[str, str] | None = None) -> Router:
        port = port or free_port()
        arguments = ["serve", "-m", self.model, "--port", port, "--cache-dir", self.directory / "cache"]
        arguments += ["--device", self.device, *self._sharing(), *options]
        return self.start(Router, "serve", arguments, port, wait, env)

    def _sharing(self) -> list[str]:
        """Nodes with the tiny model share a card; another model may need all of it. A later --vram wins."""
        return ["--vram", "2G"] if self.device != "cpu" and self.model == str(TINY_MODEL) else []

    def close(self) -> None:
        """Stops what still runs, newest first. Fails if a daemon had crashed, or a sanitizer has spoken."""
        try:
            for daemon in reversed(self.daemons):
                if not daemon.killed:
                    daemon.stop()
        finally:
            for daemon in self.daemons:
                daemon.kill()
                print(f"--- {daemon.name}\n{daemon.log[-4000:]}")  # pytest shows it if the test failed
        for daemon in self.daemons:
            assert not SANITIZER_REPORT.search(daemon.log), f"{daemon.name}:\n{daemon.log}"
