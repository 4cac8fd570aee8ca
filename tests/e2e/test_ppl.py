"""`baton ppl`, against transformers and between devices."""

import math
import struct
from typing import Any

import pytest
from cluster import ROOT, TINY_MODEL, Cluster


def test_perplexity_is_that_of_transformers(cluster: Cluster, expected: Any) -> None:
    """A chunk whose scored half is a greedy continuation, so that its log-probabilities are known."""
    case = next(case for case in expected["cases"] if case["name"] == "two-tokens")
    tokens = case["ids"] + case["greedy_ids"][:10]
    record = bytes(2 * (4 + 1024))
    path = cluster.directory / "base.bin"
    path.write_bytes(b"_logits_" + struct.pack("<15i", 12, 1024, 1, *tokens) + record * 5)
    result = cluster.report("ppl", "-m", TINY_MODEL, "--device", "cpu", "--base-logits", path, "--kv", "f16")
    assert result["tokens"] == 5
    loss = -sum(step[0] for step in case["top_logprobs"][5:10]) / 5
    assert math.log(result["perplexity"]) == pytest.approx(loss, abs=1e-3)
    path.write_bytes(path.read_bytes()[:-1])
    assert "cut short" in cluster.run("ppl", "-m", TINY_MODEL, "--base-logits", path, status=1).stderr


def test_a_card_gives_the_perplexity_of_the_cpu(cluster: Cluster) -> None:
    if cluster.device == "cpu":
        pytest.skip("needs a card")
    base, common = cluster.directory / "base.bin", ["ppl", "-m", cluster.model]
    text = ["-f", ROOT / "README.md", "--ctx", 64, "--chunks", 8]
    reference = cluster.report(*common, *text, "--device", "cpu", "--save-logits", base)
    result = cluster.report(*common, "--base-logits", base, "--device", cluster.device)
    print(reference, result)
    assert result["kl"] < 0.05 and result["perplexity"] == pytest.approx(reference["perplexity"], rel=0.05)
