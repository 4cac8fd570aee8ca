"""Load for a router whose node answers at once. To time a router: router_load.py MODEL TEXT_FILE"""

import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from cluster import HOST, ROOT, Cluster, Router


def start_instant_fleet(cluster: Cluster, token_gap_ms: int) -> Router:
    return cluster.router(nodes=[cluster.fake_node("instant_node", token_gap_ms)])


def http_request(path: str, fields: dict[str, object]) -> bytes:
    body = json.dumps({"max_tokens": 1, **fields}).encode()
    return b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), len(body), body)


def chat_request(text: str, size: int, **fields: object) -> bytes:
    """A conversation of about `size` bytes, in turns of 2 KB."""
    text = (text * (size // len(text) + 1))[:size]
    turns = [text[start : start + 2000] for start in range(0, size, 2000)]
    messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
    return http_request("/v1/chat/completions", {"messages": messages, **fields})


async def repeat(router: Router, requests: list[bytes]) -> list[float]:
    """Seconds for each of these unstreamed requests on one connection."""
    reader, writer = await asyncio.open_connection(HOST, router.port)
    seconds = []
    for request in requests:
        start = time.perf_counter()
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.partition(b"Content-Length: ")[2].split()[0]))
        seconds.append(time.perf_counter() - start)
        assert head.startswith(b"HTTP/1.1 200"), body
    writer.close()
    return seconds


async def follow(router: Router, tokens: int) -> list[float]:
    """When each token of one stream came."""
    reader, writer = await asyncio.open_connection(HOST, router.port)
    writer.write(chat_request("Hello.", 6, stream=True, max_tokens=tokens))
    arrivals = []
    while b"[DONE]" not in (event := await reader.readuntil(b"\n\n")):
        arrivals += [time.perf_counter()] * event.count(b'"a"')
    writer.close()
    assert len(arrivals) == tokens
    return arrivals


async def crowd(router: Router, request: bytes, clients: int, count: int, streams: int, tokens: int) -> list[float]:
    """Runs streams beside clients that repeat a request. Returns the gaps between the streams' tokens."""
    followers = asyncio.gather(*(follow(router, tokens) for _ in range(streams)))
    await asyncio.gather(*(repeat(router, [request] * count) for _ in range(clients)))
    return sorted(
        later - earlier for times in await followers for earlier, later in zip(times, times[1:], strict=False)
    )


def peak_megabytes(router: Router) -> float:
    return int(Path(f"/proc/{router.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def cpu_seconds(router: Router) -> float:
    user, system = Path(f"/proc/{router.process.pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(router: Router, text: str) -> None:
    before = cpu_seconds(router)
    asyncio.run(crowd(router, b"", 0, 0, 2000, 100))
    print(f"2,000 streams: {peak_megabytes(router):.0f} MB, {(cpu_seconds(router) - before) * 5:.1f} us of CPU a token")
    large = chat_request(text, 220_000)
    for name, requests in {
        "short chat": [chat_request(text, 100)] * 2000,
        "220 KB chat": [large] * 200,
        "new 220 KB chat": [
            chat_request(text[i * 9973 % len(text) :] + text, 220_000, cache_salt=str(i)) for i in range(200)
        ],
        "32k token ids": [http_request("/v1/completions", {"prompt": [i % 1000 for i in range(32768)]})] * 200,
    }.items():
        before = cpu_seconds(router)
        median = statistics.median(asyncio.run(repeat(router, requests)))
        cpu = (cpu_seconds(router) - before) / len(requests)
        print(f"{name}: p50 {1000 * median:.2f} ms, {1000 * cpu:.2f} ms of CPU")
    start = time.perf_counter()
    gaps = asyncio.run(crowd(router, large, 150, 10, 8, 40))
    print(f"220 KB chats from 150 clients: {1500 / (time.perf_counter() - start):.0f} a second;", end=" ")
    print(f"50 ms token gaps became {1000 * gaps[len(gaps) * 99 // 100]:.0f} ms at p99")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        cluster = Cluster(ROOT / "build/baton", sys.argv[1], "cpu", Path(directory))
        try:
            measure(start_instant_fleet(cluster, 50), Path(sys.argv[2]).read_text())
        finally:
            for daemon in reversed(cluster.daemons):
                daemon.stop()
