"""What any trained model of the family must do. `make test-gpu MODEL=FILE` runs these and shows their figures."""

from pathlib import Path
from typing import Any

import pytest
from cluster import Cluster
from conversation import user


@pytest.fixture
def info(cluster: Cluster) -> Any:
    model = cluster.report("info", cluster.model, "--device", cluster.device)["model"]
    if model["seeded"]:
        pytest.skip("seeded weights predict nothing")
    return model


@pytest.mark.usefixtures("info")
def test_it_predicts_a_simple_story_as_the_reference_does(cluster: Cluster, story: Path, capsys: Any) -> None:
    base = cluster.directory / "base.bin"

    def ppl(*options: object) -> Any:
        return cluster.report("ppl", "-m", cluster.model, *options)

    reference = ppl("-f", story, "--ctx", 96, "--device", "cpu", "--kv", "f16", "--save-logits", base)
    found = ppl("--base-logits", base, "--device", cluster.device)
    with capsys.disabled():
        print(f"\nperplexity {found['perplexity']:.3f}; {reference['perplexity']:.3f} on the CPU; KL {found['kl']:.1e}")
    assert found["perplexity"] < 100  # a model that is read wrongly gives thousands
    assert found["kl"] < 0.05


def test_drafts_are_accepted_and_change_nothing(cluster: Cluster, info: Any, capsys: Any) -> None:
    if not info["mtp_bytes"]:
        pytest.skip("the file has no MTP block")
    request = {"messages": [user("Count from 1 to 90.")], "chat_template_kwargs": {"enable_thinking": False}}
    replies = []
    for options in (["--draft", 0], []):
        node = cluster.node(*options)
        router = cluster.router(nodes=[node])
        response = router.request("POST", "/v1/chat/completions", request | {"temperature": 0, "max_tokens": 120})
        replies.append(response.json())
        router.stop()
        node.stop()
    plain, drafting = replies
    accepted, drafted = drafting["baton"]["accepted_tokens"], drafting["baton"]["drafted_tokens"]
    with capsys.disabled():
        print(f"\n{accepted} of {drafted} drafts accepted in {drafting['choices'][0]['message']['content'][:40]!r}")
    assert drafting["choices"] == plain["choices"]
    assert accepted > drafted / 2
