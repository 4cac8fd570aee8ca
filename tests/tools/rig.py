"""What the figures of measure.py share: daemons, prompts, and a client that notes when tokens arrive."""

import http.client
import json
import os
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cluster import HOST, Cluster, Daemon, Router, wait_until
from conversation import DEBUG, least_memory, stored

K = 1024
TURN_TOKENS = 64
CHECKPOINT_LAG = 4  # a node keeps a raw prompt's state so far before its end
ADDED_TOKENS = 300  # the end of a vocabulary is not text
CARD_CACHE_MIN = 2800  # about what --cache-min comes to on an H100

Prompt = list[int]


class Stream(threading.Thread):
    """One streamed completion. Its body is written before it is started, so that this is not timed."""

    def __init__(self, router: Router, prompt: Prompt, max_tokens: int = 1) -> None:
        super().__init__(daemon=True)
        options = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        self.body = json.dumps({"prompt": prompt, "max_tokens": max_tokens, **options}).encode()
        self.port = router.port
        self.arrivals: list[float] = []
        self.last: Any = "no answer"

    def run(self) -> None:
        connection = http.client.HTTPConnection(HOST, self.port)
        self.sent = time.perf_counter()
        try:
            connection.request("POST", "/v1/completions", self.body, {"Content-Type": "application/json"})
            for line in connection.getresponse():
                if b'"choices":[{' in line:
                    self.arrivals.append(time.perf_counter())
                elif b"{" in line:
                    self.last = json.loads(line.removeprefix(b"data:"))
        except (OSError, http.client.HTTPException) as error:
            self.last = repr(error)
        finally:
            connection.close()

    def begin(self, tokens: int) -> None:
        self.start()
        wait_until(lambda: len(self.arrivals) >= tokens or not self.is_alive(), "a stream's first tokens")

    def finish(self) -> "Stream":
        if not self.ident:
            self.start()
        self.join()
        assert "usage" in self.last, f"a request failed: {self.last}"
        return self

    @property
    def first_token_ms(self) -> float:
        return (self.arrivals[0] - self.sent) * 1000

    @property
    def tier(self) -> str:
        return str(self.last["baton"]["tier"])

    @property
    def restore_ms(self) -> float:
        timings = self.last["baton"]["timings"]
        return float(timings["queue_ms"] + timings["restore_ms"])

    @property
    def recomputed(self) -> int:
        usage = self.last["usage"]
        return int(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"])


def spread(values: Iterable[float], unit: str) -> str:
    ordered = sorted(values)
    return f"{statistics.median(ordered):,.1f} {unit} ({ordered[0]:,.1f} to {ordered[-1]:,.1f}, n={len(ordered)})"


def first_tokens(streams: Sequence[Stream]) -> str:
    """With the tiers and the tokens that were read, so that a miss cannot pass for a resume."""
    tiers = ", ".join(f"{count} from {tier}" for tier, count in Counter(each.tier for each in streams).items())
    restore_ms = statistics.median(each.restore_ms for each in streams)
    return (
        f"{spread((each.first_token_ms for each in streams), 'ms')}, {restore_ms:.1f} of it before the first step; "
        f"{tiers}; up to {max(each.recomputed for each in streams)} tokens read"
    )


def status(router: Router) -> Any:
    return router.request("GET", "/admin/status").json()


def counters(router: Router) -> Counter[str]:
    """The nodes' own figures, summed. They reach the router with a heartbeat."""
    time.sleep(1.2)
    total: Counter[str] = Counter()
    for node in status(router)["nodes"]:
        total.update(node["figures"])
    return total


class Rig(Cluster):
    """Sizes are given as for a card, and divided by `scale`."""

    def __init__(self, binary: Path, model: str, device: str, directory: Path, scale: int) -> None:
        super().__init__(binary, model, device, directory)
        self.scale = scale
        info = json.loads(self.run("info", model, "--device", device, "--json").stdout)
        plan = info["memory_plan"]
        self.context, self.token_limit = plan["context"], info["shape"]["vocabulary"] - ADDED_TOKENS
        self.state_bytes, self.token_bytes = (
            plan["state_bytes"] // plan["states"],
            plan["kv_bytes"] // plan["kv_tokens"],
        )
        self.shelves: dict[int, list[Prompt]] = {}
        self.is_cold = False
        self.draw = random.Random(1)

    def _sharing(self) -> list[str]:
        """A node has the whole card, as by default."""
        return [] if self.scale == 1 else ["--cache-min", str(self.size(CARD_CACHE_MIN))]

    def size(self, tokens: int) -> int:
        return max(tokens // self.scale, 16)

    def checkpoint_bytes(self, tokens: int) -> int:
        return int(self.state_bytes + tokens * self.token_bytes)

    def tight(self, slots: int, tokens: int) -> list[object]:
        """Options that leave a node KV for just so many tokens."""
        return least_memory(self, slots, tokens)

    def text(self, tokens: int) -> Prompt:
        return self.draw.choices(range(self.token_limit), k=tokens)

    def one_node(self, *options: object, store: Daemon | None = None, key: Sequence[object] = ()) -> Router:
        """A router with one node, `self.last_node`, that has read a prompt of its own and its next turn."""
        stores = [store] if store else []
        self.last_node = self.node(*DEBUG, *key, *options, stores=stores)
        router = self.router(*key, nodes=[self.last_node])
        prompt = self.text(self.size(8 * K))
        Stream(router, prompt).finish()
        if store:
            self.wait_stored(len(prompt))
        Stream(router, prompt + self.text(TURN_TOKENS), 16).finish()
        return router

    def fleet(self, nodes: Sequence[Daemon]) -> Router:
        router = self.router(nodes=nodes)
        router.wait_for(
            lambda: sum(node["state"] == "ready" for node in status(router)["nodes"]) == len(nodes), "nodes"
        )
        return router

    def wait_stored(self, tokens: int, count: int = 1) -> None:
        node = self.last_node
        node.wait_for(
            lambda: stored(node).count(tokens - CHECKPOINT_LAG) >= count, f"{count} stored of {tokens} tokens"
        )

    def library(self, wanted: dict[int, int], *options: object, cold: bool = False) -> Daemon:
        """A store with at least so many conversations of each depth, `self.shelves[depth]`, which last from figure to
        figure. Its file is in the page cache, unless `cold`. Call it while no daemon runs."""
        directory = self.directory / "library"
        lacking = {depth: count - len(self.shelves.setdefault(depth, [])) for depth, count in wanted.items()}
        if max(lacking.values()) > 0:
            self._stock(self.store(directory=directory), lacking)
        with (directory / "checkpoints.mdb").open("rb") as file:
            if cold:  # before the store starts, since pages that are mapped would stay
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while self.is_cold and not cold and file.read(1 << 24):
                pass
        self.is_cold = cold
        return self.store(*options, directory=directory)

    def _stock(self, store: Daemon, lacking: dict[int, int]) -> None:
        self.last_node = self.node(*DEBUG, "--cache-min", 8, "--write-budget", "64G", "--cache-ram", 0, stores=[store])
        router = self.router(nodes=[self.last_node])
        prompts = {depth: [self.text(self.size(depth)) for _ in range(count)] for depth, count in lacking.items()}
        for shelf in prompts.values():
            for prompt in shelf:
                Stream(router, prompt).finish()
        for depth, shelf in prompts.items():
            self.wait_stored(self.size(depth), len(shelf))
            self.shelves[depth] += shelf
        self.kill_all()

    def bench(self, router: Router, *arguments: object) -> Any:
        common = ["--url", router.url, "--json", "--token-limit", self.token_limit]
        return json.loads(self.run("bench", *common, *arguments).stdout)

    def kill_all(self) -> None:
        """A node that was stopped gently would first store all that it holds."""
        for daemon in reversed(self.daemons):
            daemon.kill()
