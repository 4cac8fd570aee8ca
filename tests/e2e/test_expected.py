"""The tiny model, through HTTP, against what transformers computes in float32."""

from concurrent.futures import ThreadPoolExecutor
from statistics import mean
from typing import Any

import pytest
from cluster import Cluster, Router

pytestmark = pytest.mark.tiny

# llama.cpp's absolute errors (mean, max), from tests/tiny/README.md.
BOUNDS = {"top token": (0.004, 0.10), "above -5": (0.016, 0.20), "all eight": (0.06, 2.7)}


def errors_of(router: Router, case: Any) -> list[tuple[int, float, float]]:
    """The rank, expected value and error of each log-probability."""
    request = {"model": "any", "prompt": case["ids"], "max_tokens": len(case["greedy_ids"]), "temperature": 0}
    request |= {"logprobs": 20, "ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    response = router.request("POST", "/v1/completions", request)
    assert response.status == 200, response.text
    choice = response.json()["choices"][0]
    assert choice["token_ids"] == case["greedy_ids"], case["name"]
    steps = zip(choice["logprobs"]["top_logprobs"], case["top_ids"], case["top_logprobs"], strict=True)
    return [
        (rank, value, abs(got[f"token_id:{token}"] - value))
        for got, tokens, values in steps
        for rank, (token, value) in enumerate(zip(tokens, values, strict=True))
    ]


@pytest.mark.parametrize(("kv", "streams"), [("q8", 1), ("f16", 12)])
def test_the_tiny_model_is_as_close_to_transformers_as_llama_cpp_is(
    cluster: Cluster, expected: Any, kv: str, streams: int
) -> None:
    router = cluster.router(nodes=[cluster.node("--kv", kv)])
    cases = [case for case in expected["cases"] if kv == "q8" or cluster.device != "cpu" or len(case["ids"]) < 2000]
    with ThreadPoolExecutor(streams) as pool:
        rows = [row for case in pool.map(lambda case: errors_of(router, case), cases) for row in case]
    groups = {
        "top token": [error for rank, _, error in rows if rank == 0],
        "above -5": [error for _, value, error in rows if value > -5],
        "all eight": [error for _, _, error in rows],
    }
    for name, errors in groups.items():
        print(f"{kv}, {name}: mean {mean(errors):.5f}, max {max(errors):.4f}")
    for name, errors in groups.items():
        assert mean(errors) <= BOUNDS[name][0] and max(errors) <= BOUNDS[name][1], name
