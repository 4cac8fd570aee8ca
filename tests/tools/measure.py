"""Takes the figures that need a whole cluster arranged, and prints each as a Markdown row. See docs/bench.md.

python3 tests/tools/measure.py                                   # all of them, on a card
python3 tests/tools/measure.py resume failover
python3 tests/tools/measure.py -m tests/tiny/tiny.gguf --device cpu --scale 32
"""

import argparse
import json
import math
import re
import secrets
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from cluster import ROOT, Daemon, Router
from rig import TURN_TOKENS, K, Prompt, Rig, Stream, counters, first_tokens, spread, status

Rows = Iterator[tuple[str, str]]
Figure = Callable[[Rig], Rows]
Window = tuple[float, float]

FIGURES: dict[str, tuple[Figure, int]] = {}
DEPTH, WARM_UP = 32 * K, 6 * K  # of conversations in the library
REPEATS = 3


def figure(limit_s: int) -> Callable[[Figure], Figure]:
    def register(function: Figure) -> Figure:
        FIGURES[function.__name__.replace("_", "-")] = function, limit_s
        return function

    return register


def next_turn(rig: Rig, prompt: Prompt, changed: int = 0) -> Prompt:
    kept = len(prompt) - changed
    return prompt[:kept] + [(token + 1) % rig.token_limit for token in prompt[kept:]] + rig.text(TURN_TOKENS)


def newcomer(rig: Rig, *options: object, store: Daemon, key: Sequence[object] = ()) -> Router:
    """A router whose node has also fetched one conversation, which is never a measured one."""
    router = rig.one_node(*options, store=store, key=key)
    Stream(router, next_turn(rig, rig.shelves[WARM_UP][0])).finish()
    return router


def ranks(percentiles: Any) -> str:
    return ", ".join(f"{name} {value:,.1f}" for name, value in percentiles.items()) + " ms"


# ---- Resuming


def disk_reads(pid: int) -> int:
    return int(re.findall(r"^read_bytes: (\d+)", Path(f"/proc/{pid}/io").read_text(), re.MULTILINE)[0])


def resume_rows(rig: Rig, label: str, changed: int = 0, key: Sequence[object] = (), cold: bool = False) -> Rows:
    depths = [8 * K, DEPTH, 90 * K]
    store = rig.library({WARM_UP: 1} | dict.fromkeys(depths, REPEATS), *key, cold=cold)
    router = newcomer(rig, store=store, key=key)
    for depth in depths:
        before = disk_reads(store.process.pid) if cold else 0
        streams = [Stream(router, next_turn(rig, each, changed)).finish() for each in rig.shelves[depth][:REPEATS]]
        read = f"; {(disk_reads(store.process.pid) - before) / REPEATS / 1e6:.1f} MB each from disk" if cold else ""
        yield f"{label} at {rig.size(depth)}", first_tokens(streams) + read


@figure(limit_s=120)
def resume(rig: Rig) -> Rows:
    yield from resume_rows(rig, "Resume from a store")


@figure(limit_s=90)
def resume_rerendered(rig: Rig) -> Rows:
    yield from resume_rows(rig, "Resume from a store, re-rendered,", changed=2)


@figure(limit_s=90)
def resume_sealed(rig: Rig) -> Rows:
    key = rig.directory / "cluster.key"
    key.touch(0o600)
    key.write_text(secrets.token_hex(32))
    yield from resume_rows(rig, "Resume from a store, sealed,", key=["--cluster-key", key])


@figure(limit_s=90)
def resume_cold(rig: Rig) -> Rows:
    yield from resume_rows(rig, "Resume from a store's disk", cold=True)


@figure(limit_s=90)
def resume_crowd(rig: Rig) -> Rows:
    router = newcomer(rig, store=rig.library({WARM_UP: 1, DEPTH: 16}))
    streams = [Stream(router, next_turn(rig, prompt)) for prompt in rig.shelves[DEPTH]]
    for stream in streams:
        stream.start()
    yield f"16 resumes at once at {rig.size(DEPTH)}", first_tokens([stream.finish() for stream in streams])


@figure(limit_s=60)
def resume_ram(rig: Rig) -> Rows:
    """Six conversations take turns on a node whose VRAM holds three, so a resume must also make room."""
    tokens = rig.size(DEPTH) + 5 * TURN_TOKENS
    memory = [*rig.tight(16, 3 * tokens), "--cache-ram", 16 * rig.checkpoint_bytes(tokens)]
    router = newcomer(rig, *memory, store=rig.library({WARM_UP: 1, DEPTH: 6}))
    prompts, streams = rig.shelves[DEPTH][:6], []
    for _ in range(4):
        prompts = [next_turn(rig, prompt) for prompt in prompts]
        streams += [Stream(router, prompt).finish() for prompt in prompts]
    from_ram = [stream for stream in streams if stream.tier == "ram"]
    assert from_ram, f"none came from RAM: {first_tokens(streams)}"
    yield f"Resume from RAM into full VRAM at {rig.size(DEPTH)}", first_tokens(from_ram)


@figure(limit_s=90)
def failover(rig: Rig) -> Rows:
    store = rig.library({WARM_UP: 1, DEPTH: REPEATS})
    share = [] if rig.device == "cpu" else ["--vram", "36G"]
    nodes: list[Daemon] = []
    pauses = []
    for prompt in rig.shelves[DEPTH][:REPEATS]:
        while len(nodes) < 2:
            newcomer(rig, *share, store=store).kill()
            nodes.append(rig.last_node)
        router = rig.fleet(nodes)
        stream = Stream(router, next_turn(rig, prompt), 600)
        stream.begin(tokens=50)
        [busy] = [node["url"] for node in status(router)["nodes"] if node["running"]]
        [victim] = [node for node in nodes if node.url == busy]
        victim.kill()
        nodes.remove(victim)
        report = stream.finish().last["baton"]
        assert (report["failovers"], report["tier"]) == (1, "store"), f"not a failover through the store: {report}"
        pauses.append(max(after - before for before, after in pairwise(stream.arrivals)) * 1000)
        router.kill()
    yield f"Longest pause when a node is killed at {rig.size(DEPTH)}", spread(pauses, "ms")


# ---- What checkpoints cost


@figure(limit_s=60)
def bytes_written(rig: Rig) -> Rows:
    """Turns are spaced, since a checkpoint that is still queued would be replaced by the next one."""
    router = rig.one_node(store=rig.store())
    prompt, turns, added = rig.text(rig.size(DEPTH)), 30, rig.size(500)
    Stream(router, prompt).finish()
    rig.wait_stored(len(prompt))
    before = counters(router)
    for _ in range(turns):
        prompt += rig.text(added)
        Stream(router, prompt, added // 8).finish()
        time.sleep(0.15)
    grown = counters(router) - before
    yield (
        f"Bytes written for a turn of {added} tokens at {rig.size(DEPTH)}",
        f"{grown['written_bytes_total'] / turns / 1e6:.2f} MB, the mean of {turns} turns; "
        f"{grown['checkpoints_written_total']} checkpoints written",
    )


@figure(limit_s=90)
def decode_lost(rig: Rig) -> Rows:
    """One stream's rate while bytes move and no prompt is read, against its rate just before."""
    router = newcomer(rig, store=rig.library({WARM_UP: 1, DEPTH: 16}))
    watched = Stream(router, rig.text(rig.size(K)), rig.context // 2)
    watched.begin(tokens=100)

    def rate(windows: Iterable[Window]) -> float:
        counts = [(sum(start <= at < end for at in watched.arrivals), end - start) for start, end in windows]
        return sum(count for count, _ in counts) / sum(seconds for _, seconds in counts)

    def writing(stream: Stream, number: int) -> Window:
        rig.wait_stored(rig.size(DEPTH), number + 1)
        return stream.arrivals[0], time.perf_counter()

    def fetching(stream: Stream, number: int) -> Window:
        assert stream.tier == "store", first_tokens([stream])
        return stream.sent, stream.sent + stream.restore_ms / 1000

    for label, prompts, window in [
        ("written", [rig.text(rig.size(DEPTH)) for _ in range(4)], writing),
        ("fetched", [next_turn(rig, prompt) for prompt in rig.shelves[DEPTH]], fetching),
    ]:
        quiet, busy = [], []
        for number, stream in enumerate([Stream(router, prompt) for prompt in prompts]):
            time.sleep(0.25)
            quiet.append((time.perf_counter() - 0.2, time.perf_counter()))
            busy.append(window(stream.finish(), number))
        time.sleep(0.05)
        assert watched.is_alive(), f"the stream ended too soon: {watched.last}"
        yield (
            f"Decode lost while checkpoints of {rig.size(DEPTH)} are {label}",
            f"{1 - rate(busy) / rate(quiet):.1%}: {rate(busy):,.0f} against {rate(quiet):,.0f} tok/s, "
            f"over {sum(end - start for start, end in busy):.2f} s",
        )


@figure(limit_s=90)
def checkpoint_cost(rig: Rig) -> Rows:
    sizes = ",".join(str(rig.size(tokens)) for tokens in (512, 2 * K, 8 * K, DEPTH))
    without = rig.bench(rig.one_node("--no-state-cache"), "-p", sizes, "-r", 5)["rows"]
    rig.kill_all()
    for plain, row in zip(
        without, rig.bench(rig.one_node(store=rig.store()), "-p", sizes, "-r", 5)["rows"], strict=True
    ):
        fast, slow = statistics.median(plain["values"]), statistics.median(row["values"])
        yield (
            f"Time that checkpoints add to a prompt of {row['tokens']}",
            f"{fast / slow - 1:.1%}: {slow:,.0f} against {fast:,.0f} tok/s with --no-state-cache",
        )


# ---- Loads


@figure(limit_s=30)
def together(rig: Rig) -> Rows:
    router = rig.one_node(store=rig.store())
    load = f"conversations=32,prompt={rig.size(256)},reply=1"
    rates = [rig.bench(router, load)["all"]["input_tokens_per_second"] for _ in range(6)]
    yield f"32 prompts of {rig.size(256)} arriving together", spread(rates[1:], "tok/s")


@figure(limit_s=90)
def closed_loop(rig: Rig) -> Rows:
    router = rig.one_node("--draft", 0, store=rig.store())
    row = rig.bench(router, f"conversations=32,concurrency=16,prompt={rig.size(8 * K)},reply={rig.size(K)}")["all"]
    yield (
        f"16 streams, {rig.size(8 * K)} in and {rig.size(K)} out, --draft 0",
        f"{row['output_tokens_per_second']:,.0f} output tok/s over 32 requests; gaps {ranks(row['gap_ms'])}",
    )


@figure(limit_s=40)
def long_prompt(rig: Rig) -> Rows:
    tokens = rig.size(90 * K)
    streams, long, short = rig.bench(
        rig.one_node(store=rig.store()),
        f"background,conversations=8,prompt={rig.size(K)},reply=32k",
        f"prompt={tokens},reply=1",
        f"start=100ms,conversations=5,concurrency=1,prompt={rig.size(256)},reply=1",
    )["loads"]
    yield (
        f"Gaps in 8 streams while {tokens} tokens are read",
        f"{ranks(streams['gap_ms'])}, over {long['seconds']:.2f} s",
    )
    late = "" if short["seconds"] + 0.1 < long["seconds"] else "; the long prompt was read before the last of them"
    yield f"First token of 5 prompts of {rig.size(256)} meanwhile", ranks(short["first_token_ms"]) + late


@figure(limit_s=60)
def mixed_depths(rig: Rig) -> Rows:
    """The prompts are read in a first run, so that the second only decodes."""
    router = rig.one_node()
    streams = {rig.size(K): 20, rig.size(8 * K): 8, rig.size(DEPTH): 3, rig.size(90 * K): 1}
    for reply in 1, rig.size(K):
        loads = [f"conversations={count},prompt={depth},reply={reply}" for depth, count in streams.items()]
        row = rig.bench(router, "--seed", 1, *loads)["all"]
    yield (
        "Streams of mixed depths: " + ", ".join(f"{count} at {depth}" for depth, count in streams.items()),
        f"{row['output_tokens_per_second']:,.0f} tok/s, {row['cached_percent']:.1f}% of the prompts cached",
    )


@figure(limit_s=60)
def schema(rig: Rig) -> Rows:
    """No string is free, or seeded weights would stay in it, where masks cost least."""
    fields = {
        "id": {"type": "integer", "minimum": 0, "maximum": 99999},
        "name": {"type": "string", "maxLength": 24},
        "kind": {"enum": ["person", "place", "thing"]},
        "active": {"type": "boolean"},
    }
    records = {"type": "array", "minItems": K, "items": {"type": "object", "properties": fields, "required": [*fields]}}
    plain = {"chat_template_kwargs": {"enable_thinking": False}}
    held = plain | {"response_format": {"type": "json_schema", "json_schema": {"name": "records", "schema": records}}}
    router = rig.one_node()
    for count in 1, 16:
        load = f"conversations={count},prompt=64,reply={max(rig.size(512), 64)}"
        runs = [rig.bench(router, "--chat", "--extra-body", json.dumps(body), load) for body in [plain, held] * REPEATS]
        rates = [run["all"]["stream_tokens_per_second"] * count for run in runs]
        free, masked = statistics.median(rates[0::2]), statistics.median(rates[1::2])
        yield f"Decode lost to a schema, x {count}", f"{1 - masked / free:.1%}: {masked:,.0f} against {free:,.0f} tok/s"


@figure(limit_s=60)
def full_context(rig: Rig) -> Rows:
    reply = TURN_TOKENS
    tokens = rig.size(rig.context) - reply
    row = rig.bench(rig.one_node(), f"prompt={tokens},reply={reply}")["all"]
    assert row["output_tokens"] == reply, row
    seconds = row["first_token_ms"]["max"] / 1000
    yield (
        f"A context of {tokens + reply}",
        f"read in {seconds:.2f} s, {tokens / seconds:,.0f} tok/s; then {row['stream_tokens_per_second']:,.0f} tok/s",
    )


@figure(limit_s=60)
def set_aside(rig: Rig) -> Rows:
    """The KV holds the eight prompts, and half of their replies."""
    prompt, reply = max(rig.size(4 * K), 256), max(rig.size(2 * K), 512)
    ram = 16 * rig.checkpoint_bytes(prompt + reply)
    router = rig.one_node(*rig.tight(8, 8 * prompt + 4 * reply), "--cache-ram", ram)
    before = counters(router)
    row = rig.bench(router, f"conversations=8,prompt={prompt},reply={reply}")["all"]
    grown = counters(router) - before
    assert grown["set_aside_total"] and row["output_tokens"] == 8 * reply, (grown, row)
    yield (
        f"8 streams, {prompt} in and {reply} out, in too little VRAM",
        f"all finished; {grown['set_aside_total']} times set aside, "
        f"{grown['prefill_tokens_total'] - 8 * prompt} tokens read again; {row['output_tokens_per_second']:,.0f} tok/s",
    )


@figure(limit_s=300)
def multi_turn(rig: Rig) -> Rows:
    """Requests come at 0.6 of the rate that the device can serve with no cache. Without one, the number of
    conversations makes no difference, so that run has fewer."""
    prompt, message, reply, turns = rig.size(DEPTH), rig.size(448), rig.size(64), 4
    tokens = prompt + turns * (message + reply)
    memory = [*rig.tight(4, 3 * tokens), "--cache-ram", rig.checkpoint_bytes(tokens)]
    sizes = f"prompt={prompt},message={message},reply={reply}"

    def two_nodes(*options: object, store: Daemon | None = None) -> Router:
        nodes = []
        for _ in range(2):
            rig.one_node(*memory, *options, store=store).kill()
            nodes.append(rig.last_node)
        return rig.fleet(nodes)

    def converse(count: int) -> Any:
        load = f"conversations={count},turns={turns},rate={rate},think={round(count / rate * 1000)}ms,{sizes}"
        return rig.bench(router, "--seed", 1, load)["all"]

    router = two_nodes("--no-state-cache")
    alone = rig.bench(router, f"conversations=2,concurrency=1,{sizes}")["all"]
    rate = 0.6 * 2 / alone["seconds"]
    plain = converse(6)
    yield (
        f"First token with --no-state-cache, {rate:.2f} turns a second at {prompt}",
        f"{ranks(plain['first_token_ms'])} in {plain['requests']} turns; "
        f"{alone['first_token_ms']['p50']:,.1f} ms alone",
    )
    rig.kill_all()

    router = two_nodes(store=rig.store())
    before = counters(router)
    caches = before["vram_bytes"] + before["ram_bytes"]
    count = math.ceil(3 * caches / rig.checkpoint_bytes(prompt))
    row = converse(count)
    written = (counters(router) - before)["written_bytes_total"]
    yield (
        f"The same with a store, and {count} conversations: 3 times the nodes' {caches / 1e6:,.0f} MB",
        f"{ranks(row['first_token_ms'])}; the median is "
        f"{plain['first_token_ms']['p50'] / row['first_token_ms']['p50']:.1f} times lower; "
        f"{row['cached_percent']:.0f}% cached, turns by tier {row['tiers']}; "
        f"{written / row['seconds'] / 1e6:,.1f} MB/s written",
    )


def take(rig: Rig, name: str, patience: float) -> bool:
    """A figure that fails or runs out of time gets a row that says so, and does not hold up the others."""
    function, limit_s = FIGURES[name]
    started, first_daemon = time.monotonic(), len(rig.daemons)
    try:
        signal.setitimer(signal.ITIMER_REAL, limit_s * patience)
        for label, result in function(rig):
            print(f"| {label} | {result} |", flush=True)
        return True
    except Exception as error:
        print(f"| {name} | FAILED: {' '.join(repr(error).split())[:600]} |", flush=True)
        for daemon in rig.daemons[first_daemon:][-3:]:
            print(f"--- {daemon.name}\n{daemon.log[-600:]}", file=sys.stderr)
        return False
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        rig.kill_all()
        for directory in rig.directory.glob("store-*"):
            shutil.rmtree(directory)
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)


def run_out_of_time(number: int, frame: object) -> None:
    raise RuntimeError("out of time; see --patience")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", nargs="*", metavar="FIGURE", help=f"{', '.join(FIGURES)} (default: all)")
    parser.add_argument("--baton", type=Path, default=ROOT / "build/baton")
    parser.add_argument("-m", "--model", default="seeded:35b")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--scale", type=int, default=1, choices=[1, 2, 4, 8, 16, 32, 64], help="divides the sizes")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each figure's time limit")
    parser.add_argument("--dir", help="on a disk, for the stores' files: 35 GB at full size")
    options = parser.parse_args()
    if unknown := set(options.figures) - set(FIGURES):
        parser.error(f"no figure is named {', '.join(unknown)}; there are {', '.join(FIGURES)}")
    signal.signal(signal.SIGALRM, run_out_of_time)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="baton-measure-", dir=options.dir) as directory:
        rig = Rig(options.baton.resolve(), options.model, options.device, Path(directory), options.scale)
        print(f"| Work: {options.model} on {options.device} | Result |\n|---|---|", flush=True)
        taken = [take(rig, name, options.patience) for name in options.figures or FIGURES]
    return 0 if all(taken) else 1


if __name__ == "__main__":
    sys.exit(main())
