"""`baton bench`, and measure.py."""

import json
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations
from os.path import commonprefix
from pathlib import Path
from typing import Any

import pytest
from cluster import HOST, ROOT, TINY_MODEL, Cluster, free_port


def rows_of(cluster: Cluster, *options: object) -> dict[str, Any]:
    return {row["test"]: row for row in cluster.report("bench", *options)["rows"]}


def test_bench_measures_an_engine(cluster: Cluster) -> None:
    sizes = ["-p", "20,70", "-n", 3, "-d", "0,300", "--streams", 20, "--stream-depth", 5, "-r", 2, "--round", 3]
    rows = rows_of(cluster, "-m", TINY_MODEL, "--device", cluster.device, "--sampling", "recommended", *sizes)
    assert len(rows) == 8 and 1 <= rows["round of 1+3 @ d300"]["tokens_per_round"] <= 4
    assert list(rows)[:5] == ["pp20", "pp70", "tg3", "tg3 @ d300", "tg3 x 20 @ d5"]
    assert all(len(row["values"]) == 2 and row["mean"] > 0 for row in rows.values())
    assert rows["tg3"]["experts_per_layer"] == 2 < rows["tg3 x 20 @ d5"]["experts_per_layer"] <= 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-p", "many"], '"many"'),
        (["-p", 600, "--ctx", 512], "--ctx 600"),
        (["--vram", "1M"], "too little memory"),
        (["--turn", 100], "--url"),
        (["--url", "localhost:80"], "such as http://"),
        (["prompt=8"], "needs --url"),
        (["--url", "x", "-p", 8, "prompt=8"], "do not go together"),
        (["--url", "x", "--chat"], "is for loads"),
        (["--url", "x", "--extra-body", "[1]"], "a JSON object"),
        (["--url", "x", "promt=8"], '"promt" is not a setting'),
        (["--url", "x", "turns=2,trace=x"], '"turns" is not a setting of a trace'),
        (["--url", "x", "reply=0"], "reply: must be at least 1"),
        (["--url", "x", "turns=1M,message=1M"], "would have over"),
        (["--url", "x", "background"], "needs one that is not"),
    ],
)
def test_bench_refuses_what_it_cannot_run(cluster: Cluster, options: list[object], message: str) -> None:
    assert message in cluster.run("bench", "-m", TINY_MODEL, *options, status=1).stderr


class Foreign(BaseHTTPRequestHandler):
    """A server that gives neither token ids nor a tier. The name of the model says how it misbehaves."""

    seen: list[Any] = []  # the bodies, each with its path and the time when it came

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.seen.append(body | {"path": self.path, "at": time.monotonic()})
        fault = body.get("model") if body["max_tokens"] != 8 else None  # not while warming up
        self.send_response(400 if fault == "refuses" else 200)
        self.end_headers()
        if fault == "refuses":
            self.wfile.write(b'{"error": {"message": "too long"}}')
            return
        count = 1 if fault == "stops" else body["max_tokens"]
        usage = {"completion_tokens": count, "prompt_tokens_details": {"cached_tokens": 5 * (fault == "caches")}}
        choice = {"delta": {"content": "a"}} if "messages" in body else {"text": "a"}
        for number, event in enumerate([{"choices": [choice]}] * count + [{"choices": [], "usage": usage}]):
            if fault == "pauses" and number in (0, count - 1):
                time.sleep(0.05)
            if fault == "hangs" and number == 1 and count > 100:
                self.rfile.read()  # until the client leaves
                return
            self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())
        self.wfile.write(b"" if fault == "dies" else b"data: [DONE]\n\n")


@pytest.fixture(scope="module")
def foreign_url() -> Iterator[str]:
    with ThreadingHTTPServer((HOST, 0), Foreign) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://{HOST}:{server.server_port}/v1/"
        server.shutdown()


def test_bench_measures_another_server(cluster: Cluster, foreign_url: str) -> None:
    rows = rows_of(cluster, "--url", foreign_url, "-p", 30, "-n", 20, "--turn", 40)
    assert list(rows) == ["pp30", "tg20", "turn64 @ d40"]
    assert all(row["mean"] > 0 and row["cached_tokens"] == 0 and row["tier"] is None for row in rows.values())


@pytest.mark.parametrize(
    ("fault", "message"),
    [("refuses", "400: too long"), ("stops", "cut short"), ("caches", "5 tokens"), ("dies", "ended the stream early")],
)
def test_bench_does_not_report_a_spoilt_row(cluster: Cluster, foreign_url: str, fault: str, message: str) -> None:
    result = cluster.run("bench", "--url", foreign_url, "-m", fault, "-n", 20, status=1)
    assert message in result.stderr and not result.stdout


def test_bench_says_when_nobody_listens(cluster: Cluster) -> None:
    assert "no answer from" in cluster.run("bench", "--url", f"http://{HOST}:{free_port()}", status=1).stderr


def test_bench_measures_a_cluster_and_its_cache_over_a_restart(cluster: Cluster) -> None:
    server = cluster.serve("--cache-min", 1)
    sizes = ["-p", 70, "-n", 400, "-d", 0, "--streams", 3, "--stream-depth", 20, "-r", 2]
    rows = rows_of(cluster, "--url", server.url, *sizes, "--turn", 300, "--rerendered-turn", 300)
    assert [(name, row["tier"]) for name, row in rows.items()] == [
        ("pp70", "none"),
        ("tg400", "none"),
        ("tg400 x 3 @ d20", "none"),
        ("turn64 @ d300", "vram"),
        ("rerendered turn64 @ d300", "vram"),
    ]
    assert rows["turn64 @ d300"]["cached_tokens"] >= 296 and rows["rerendered turn64 @ d300"]["cached_tokens"] >= 296

    turn = ["--url", server.url, "--turn", 400, "--seed", 1, "--only-turn"]
    rows_of(cluster, *turn, "first")
    server.stop()
    server.start()
    row = rows_of(cluster, *turn, "second")["turn64 @ d400"]
    assert row["tier"] == "store" and row["cached_tokens"] >= 396


def loads_of(cluster: Cluster, url: str, *arguments: object, status: int = 0) -> Any:
    Foreign.seen.clear()
    report = cluster.report("bench", "--url", url, *arguments, status=status)
    warm_up = Foreign.seen.pop(0)
    for body in Foreign.seen:
        body["at"] -= warm_up["at"]
    return report


def test_a_load_keeps_its_sizes_its_concurrency_and_its_pauses(cluster: Cluster, foreign_url: str) -> None:
    load = "conversations=2,concurrency=1,turns=2,prompt=30,message=5,reply=4,think=40ms"
    [row] = loads_of(cluster, foreign_url, "-m", "pauses", load)["loads"]
    prompts = [body["prompt"] for body in Foreign.seen]
    assert [len(prompt) for prompt in prompts] == [30, 39, 30, 39]
    assert prompts[1][:30] == prompts[0] != prompts[2] == prompts[3][:30]
    assert Foreign.seen[1]["at"] - Foreign.seen[0]["at"] > 0.13 and row["seconds"] > 0.46
    assert (row["requests"], row["failures"], row["input_tokens"], row["output_tokens"]) == (4, 0, 138, 16)
    assert row["output_tokens_per_second"] == pytest.approx(16 / row["seconds"])
    assert row["first_token_ms"]["p50"] >= 50 and row["gap_ms"]["p50"] < row["gap_ms"]["max"]
    assert row["cached_percent"] == 0 and row["tiers"] is None


def test_conversations_arrive_at_their_rate(cluster: Cluster, foreign_url: str) -> None:
    [row] = loads_of(cluster, foreign_url, "--seed", 1, "conversations=20,rate=50,prompt=2,reply=1")["loads"]
    assert row["requests"] == 20 and Foreign.seen[-1]["at"] > 0.2


def test_a_load_can_be_chats_with_fields_of_the_users(cluster: Cluster, foreign_url: str) -> None:
    extra = json.dumps({"top_k": 7, "temperature": 0.5, "ignore_eos": None})
    report = loads_of(cluster, foreign_url, "--chat", "--extra-body", extra, "turns=2,prompt=9,message=5,reply=3")
    first, second = Foreign.seen
    assert (second["path"], second["top_k"], second["temperature"]) == ("/v1/chat/completions", 7, 0.5)
    assert "ignore_eos" not in second and second["messages"][:1] == first["messages"]
    shape = [(message["role"], len(message["content"].split())) for message in second["messages"]]
    assert shape == [("user", 9), ("assistant", 3), ("user", 5)] and report["all"]["output_tokens"] == 6


def test_a_stream_that_stalls_in_the_background_shows_its_gap(cluster: Cluster, foreign_url: str) -> None:
    behind, ahead = loads_of(cluster, foreign_url, "-m", "hangs", "background,reply=200", "start=80ms,reply=2")["loads"]
    assert behind["gap_ms"]["max"] >= 80 and behind["first_token_ms"] is None
    assert (behind["failures"], behind["output_tokens"], ahead["output_tokens"]) == (0, 0, 2)


@pytest.mark.parametrize(("fault", "message"), [("refuses", "400: too long"), ("dies", "ended the stream early")])
def test_a_load_counts_failures_and_goes_on(cluster: Cluster, foreign_url: str, fault: str, message: str) -> None:
    result = cluster.run("bench", "--url", foreign_url, "-m", fault, "turns=3,reply=2", "reply=8", status=1)
    assert "3 of 4 requests failed" in result.stderr and message in result.stderr
    assert "|failures|3|0|3|" in result.stdout.replace(" ", "")


def trace_line(timestamp: object = 0, tokens: object = 1, ids: object = (0,), reply: object = 1) -> str:
    return json.dumps({"timestamp": timestamp, "input_length": tokens, "output_length": reply, "hash_ids": ids})


def test_replayed_prompts_share_what_the_trace_says(cluster: Cluster, foreign_url: str) -> None:
    draw, chains, lines = random.Random(1), [[2**64 - 1]], []
    for number in range(1, 15):
        chains.append(draw.choice(chains)[: draw.randrange(4)] + [2**63 + number, number])
        lines.append(trace_line(5000 + 100 * number, 512 * len(chains[-1]) - number, chains[-1], number))
    path = cluster.directory / "trace.jsonl"
    path.write_bytes("\r\n".join([*lines, " ", ""]).encode("utf-8-sig"))
    load = f"trace={path},speed=10,conversations=12"
    loads_of(cluster, foreign_url, "--token-limit", "1G", load)
    prompts = {body["max_tokens"]: body["prompt"] for body in Foreign.seen}
    assert sorted(prompts) == list(range(1, 13)) and Foreign.seen[-1]["at"] > 0.1
    assert all(len(prompt) == 512 * len(chains[number]) - number for number, prompt in prompts.items())
    for a, b in combinations(prompts, 2):
        shared = 512 * len(commonprefix([chains[a], chains[b]]))
        assert len(commonprefix([prompts[a], prompts[b]])) == min(shared, len(prompts[a]), len(prompts[b]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (trace_line(9)[:-1], "expected one JSON object"),
        (trace_line(9) * 2, "expected one JSON object"),
        (trace_line("9"), '"timestamp" must be a number'),
        (trace_line(1), '"timestamp" is earlier'),
        (trace_line(9, 2**40), '"input_length" must be'),
        (trace_line(9, reply=None), '"output_length" must be'),
        (trace_line(9, 513), '"hash_ids" must be an array of 2'),
        (trace_line(9, ids=["a"]), '"hash_ids" must hold whole numbers'),
    ],
)
def test_a_bad_trace_is_refused_by_line(cluster: Cluster, line: str, message: str) -> None:
    path = cluster.directory / "trace.jsonl"
    path.write_text(f"{trace_line(2.5)}\n\n{line}\n")
    assert f"line 3: {message}" in cluster.run("bench", "--url", "x", f"trace={path}", status=1).stderr


def test_loads_on_a_cluster_over_https(cluster: Cluster, tls_files: tuple[Path, Path]) -> None:
    certificate, key = tls_files
    router = cluster.router("--tls-cert", certificate, "--tls-key", key, nodes=[cluster.node()], wait=False)
    router.wait_for_log("serves")
    bench, trust = ["bench", "--url", f"https://{HOST}:{router.port}"], {"SSL_CERT_FILE": str(certificate)}
    assert "is not trusted" in cluster.run(*bench, status=1).stderr
    other_name = cluster.run("bench", "--url", f"https://localhost:{router.port}", env=trust, status=1)
    assert "hostname mismatch" in other_name.stderr

    loads = ["conversations=2,turns=2,prompt=40,message=6,reply=4", "background,prompt=8,reply=10k"]
    chats, behind = cluster.report(*bench, *loads, env=trust)["loads"]
    assert chats["tiers"] == {"none": 2, "vram": 2} and 40 <= chats["cached_percent"] < 50
    assert (chats["input_tokens"], chats["output_tokens"]) == (180, 16) and 0 < behind["output_tokens"] < 10240
    assert cluster.report(*bench, "--chat", "prompt=5,reply=3", env=trust)["all"]["output_tokens"] == 3


def test_measure_takes_a_figure_on_a_cluster_of_its_own(cluster: Cluster) -> None:
    options = ["--baton", cluster.binary, "-m", TINY_MODEL, "--device", cluster.device, "--dir", cluster.directory]
    command = [sys.executable, ROOT / "tests/tools/measure.py", *options, "--scale", "64", "resume-ram"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "from ram; up to 68 tokens read |" in result.stdout, result
    assert not list(cluster.directory.iterdir())
