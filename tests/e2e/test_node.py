"""Speculation, memory pressure and draining, on real nodes."""

from typing import Any

import pytest
from cluster import Cluster, Router
from conversation import EAGER, chat, complete, least_memory, user
from wire import metrics, wait_for_nodes

pytestmark = pytest.mark.tiny


def story(router: Router, **sampling: Any) -> Any:
    request = {"model": "any", "messages": [user("Tell a story.")], "max_tokens": 80, "return_token_ids": True}
    return router.request("POST", "/v1/chat/completions", request | {"logprobs": True, "seed": 7} | sampling).json()


def figure(router: Router, name: str, node: str = "") -> float:
    """Of one node, or summed over all."""
    wanted = f'node_{name}{{node="{node}'
    return sum(value for sample, value in metrics(router).items() if sample.startswith(wanted))


def test_drafts_and_their_slice_never_change_the_text(cluster: Cluster) -> None:
    nodes = [cluster.node(*options) for options in (("--draft", 0), (), ("--draft-vocabulary", 256))]
    routers = [cluster.router(nodes=[node]) for node in nodes]
    for sampling in ({"temperature": 0}, {"temperature": 2, "presence_penalty": 1.5, "ignore_eos": True}):
        plain, *drafting = (story(router, **sampling, cache_salt=str(sampling)) for router in routers)
        assert plain["baton"]["drafted_tokens"] == 0
        assert all(reply["choices"] == plain["choices"] for reply in drafting)
        if sampling["temperature"] == 0:
            assert all(0 < reply["baton"]["accepted_tokens"] <= reply["baton"]["drafted_tokens"] for reply in drafting)
    # A story leaves so small a slice at once; single bytes start within it.
    plain, *drafting = (complete(router, [16, 11, 220, 17, 11, 220, 18, 11] * 8, 40) for router in routers)
    assert all(reply.bits == plain.bits for reply in drafting)
    routers[1].wait_for_log(r"drafted=[1-9]\d* accepted=[1-9]")


def test_streams_that_outgrow_vram_are_set_aside_and_all_finish(cluster: Cluster) -> None:
    node = cluster.node(*least_memory(cluster, slots=2, context=768), "--cache-ram", "16M")
    router = cluster.router(nodes=[node])
    reply = story(router, messages=[user("Count from 100 to 210.")], n=2, temperature=0, max_tokens=700)
    counted = ", ".join(map(str, range(100, 211))) + "."
    assert [choice["message"]["content"] for choice in reply["choices"]] == [counted] * 2
    router.wait_for(lambda: figure(router, "set_aside_total") > 0, "the count of requests set aside")
    assert figure(router, "prefill_tokens_total") < 100  # it came back from RAM


def test_sigterm_hands_a_stream_to_another_node_through_the_store(cluster: Cluster) -> None:
    store = cluster.store()
    nodes = [cluster.node(*EAGER, "--drain-grace", 0, stores=[store], name=name) for name in ("a", "b")]
    router = cluster.router(nodes=nodes)
    wait_for_nodes(router, 2)
    messages = [user("Count from 100 to 160.")]
    first = chat(router, messages, max_tokens=1).node
    stream = router.client.chat.completions.create(
        model="any",
        messages=messages,
        temperature=0,
        stream=True,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}, "ignore_eos": True},
    )
    deltas = (choice.delta.content or "" for chunk in stream for choice in chunk.choices)
    text = "".join(next(deltas) for _ in range(5))
    nodes["ab".index(first)].stop()
    other = "b" if first == "a" else "a"
    counted = ", ".join(map(str, range(100, 161))) + "."
    while len(text) < len(counted):
        text += next(deltas)
    assert text.startswith(counted)
    router.wait_for(lambda: figure(router, "generated_tokens_total", other), "the other's tokens")
    assert figure(router, "fetched_bytes_total") > 0
    assert figure(router, "prefill_tokens_total", other) == 1
    stream.close()


def test_the_requests_of_a_router_that_vanished_are_cancelled(cluster: Cluster) -> None:
    node = cluster.node("--slots", 1)
    gone, other = (cluster.router(nodes=[node]) for _ in range(2))
    stream = gone.client.chat.completions.create(
        model="any", messages=[user("Say: on")], stream=True, extra_body={"ignore_eos": True}
    )
    next(stream), next(stream)
    gone.kill()
    assert len(complete(other, [1, 2, 3]).tokens) == 4
    stream.close()


def test_a_node_names_what_keeps_it_from_starting(cluster: Cluster) -> None:
    running = cluster.node()
    for options, port, cause in [
        ((), running.port, "in use"),
        (("--vram", "1M"), 0, "too little memory"),
        (("--store", "nonsense"), 0, "nonsense"),
        (("--cluster-key", "absent.key"), 0, "absent.key"),
    ]:
        refused = cluster.node(*options, port=port, wait=False)
        assert refused.wait_exit() == 1 and cause in refused.log, refused.log
