"""baton info and baton bench."""

import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import pytest
from cluster import HOST, ROOT, TINY_MODEL, Cluster, free_port


def rows_of(cluster: Cluster, *options: object) -> dict[str, Any]:
    return {row["test"]: row for row in json.loads(cluster.run("bench", "--json", *options).stdout)["rows"]}


def test_the_seeded_35b_has_the_real_files_tensors(cluster: Cluster) -> None:
    report = json.loads(cluster.run("info", "seeded:35b", "--device", "cpu", "--vram", "8G", "--json").stdout)
    counts = {name: entry["tensors"] for name, entry in report["types"].items()}
    assert counts == {"F32": 368, "Q8_0": 260, "MXFP4": 80, "Q5_K": 40, "Q6_K": 3, "BF16": 2}
    assert (report["model"]["weight_bytes"], report["model"]["mtp_bytes"]) == (22_171_582_976, 512_079_872)
    token = report["per_token"]
    assert (token["state_bytes"], token["f16_kv_bytes"]) == (62_914_560 + 2_949_120, 20_480)
    assert (token["q8_kv_bytes"], token["q8q4_kv_bytes"]) == (10_880, 8_320)
    assert token["shared_weight_bytes"] + token["expert_bytes"] + token["head_bytes"] == pytest.approx(2.73e9, rel=0.01)
    assert report["memory_plan"]["total_bytes"] <= 8 << 30


def test_info_names_a_damaged_tensor(cluster: Cluster) -> None:
    damaged = bytearray(TINY_MODEL.read_bytes())
    damaged[-2000:] = b"\xff" * 2000
    path = cluster.directory / "damaged.gguf"
    path.write_bytes(damaged)
    assert "fingerprint" in cluster.run("info", TINY_MODEL, "--full").stdout
    assert "not finite; download the file again" in cluster.run("info", path, "--full", status=1).stderr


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
        (["--url", "localhost:80"], "plain HTTP"),
    ],
)
def test_bench_refuses_what_it_cannot_run(cluster: Cluster, options: list[object], message: str) -> None:
    assert message in cluster.run("bench", "-m", TINY_MODEL, *options, status=1).stderr


class Foreign(BaseHTTPRequestHandler):
    """A server that gives neither token ids nor a tier. The name of the model says how it misbehaves."""

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fault = body.get("model") if body["max_tokens"] != 8 else None  # not while warming up
        self.send_response(400 if fault == "refuses" else 200)
        self.end_headers()
        if fault == "refuses":
            self.wfile.write(b'{"error": {"message": "too long"}}')
            return
        count = 1 if fault == "stops" else body["max_tokens"]
        usage = {"completion_tokens": count, "prompt_tokens_details": {"cached_tokens": 5 * (fault == "caches")}}
        for event in [{"choices": [{"text": "a"}]}] * count + [{"choices": [], "usage": usage}]:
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


def test_a_card_gives_the_perplexity_of_the_cpu(cluster: Cluster) -> None:
    if cluster.device == "cpu":
        pytest.skip("needs a card")
    base, common = cluster.directory / "base.bin", ["ppl", "-m", cluster.model, "--json"]
    text = ["-f", ROOT / "README.md", "--ctx", 64, "--chunks", 8]
    reference = json.loads(cluster.run(*common, *text, "--device", "cpu", "--save-logits", base).stdout)
    result = json.loads(cluster.run(*common, "--base-logits", base, "--device", cluster.device).stdout)
    print(reference, result)
    assert result["kl"] < 0.05 and result["perplexity"] == pytest.approx(reference["perplexity"], rel=0.05)
