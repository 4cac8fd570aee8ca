"""Nothing is recomputed needlessly, and what is recomputed is explained."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from cluster import Cluster, Daemon, Router, restart
from conversation import DEBUG, EAGER, Message, chat, complete, filler, least_memory, stored, system, user, wait_stored

pytestmark = pytest.mark.tiny


@dataclass
class Pair:
    """Two nodes on one store, each behind its own router."""

    cluster: Cluster
    node: Daemon  # the one behind `here`
    here: Router
    there: Router


@pytest.fixture(scope="module")
def pair(module_cluster: Cluster) -> Iterator[Pair]:
    store = module_cluster.store()
    nodes = [module_cluster.node("--cache-min", 400, "--fetch", "always", *DEBUG, stores=[store]) for _ in range(2)]
    yield Pair(module_cluster, nodes[0], *(module_cluster.router(nodes=[node]) for node in nodes))


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("reasoning", ["sent back", "left out", "empty"])
def test_a_turn_recomputes_at_most_the_last_reply_and_the_new_message(
    pair: Pair, thinking: bool, reasoning: str
) -> None:
    messages: list[Message] = []
    header = 0
    for turn in range(10):
        messages.append(user(f"Say: turn {turn}"))
        reply = chat(pair.here, messages, thinking, cache_salt=f"{thinking} {reasoning}")
        assert reply.text == f"turn {turn}"
        assert reply.cached >= header and reply.miss is None
        header = reply.prompt_tokens - (2 if thinking else 4)
        kept = {"sent back": reply.message, "left out": {}, "empty": {"reasoning_content": ""}}[reasoning]
        messages.append(kept | {"role": "assistant", "content": reply.text})


def test_a_reply_that_comes_back_as_it_was_is_not_recomputed(pair: Pair) -> None:
    options = {"chat_template_kwargs": {"preserve_thinking": True}}
    messages = [user("Say: kept whole")]
    first = chat(pair.here, messages, True, **options)
    second = chat(pair.here, [*messages, first.message, user("Say: more")], True, **options)
    assert second.cached == first.prompt_tokens + len(first.tokens) - 1


def test_a_respelt_tool_call_is_recomputed_once_and_the_next_query_returns_to_the_loops_start(pair: Pair) -> None:
    schema = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "number"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    messages = [user("Call weather with city=Oslo | days=3")]
    first = chat(pair.here, messages, True, 80, tools=tools)
    call = first.message["tool_calls"][0]
    call["function"]["arguments"] = '{"days": 3.0, "city": "Oslo"}'
    messages += [first.message, {"role": "tool", "tool_call_id": call["id"], "content": "Call weather with city=Rome"}]
    second = chat(pair.here, messages, True, 80, tools=tools)
    assert second.cached == first.prompt_tokens - 2
    messages += [
        second.message,
        {"role": "tool", "tool_call_id": second.message["tool_calls"][0]["id"], "content": "sun"},
    ]
    third = chat(pair.here, messages, True, 80, tools=tools)
    assert third.cached >= second.prompt_tokens - 2
    fourth = chat(pair.here, [*messages, third.message, user("Say: thanks")], True, tools=tools)
    assert fourth.cached == first.prompt_tokens - 2


@pytest.mark.parametrize("tokens", [300, 480, 1500, 20000])
def test_conversations_share_a_system_prompt_on_any_node_if_it_is_long_enough(pair: Pair, tokens: int) -> None:
    if tokens > 1500 and pair.cluster.device == "cpu":
        pytest.skip("too slow on the CPU")
    prompt = system(" ".join(["a"] * tokens))
    first = chat(pair.here, [prompt, user("Say: one")], max_tokens=1, cache_salt=str(tokens))
    second = chat(pair.here, [prompt, user("Say: two")], max_tokens=1, cache_salt=str(tokens))
    assert (first.cached, second.tier) == (0, "vram") and tokens <= second.cached < tokens + 10
    if tokens > 400:
        wait_stored(pair.node, second.cached)
    third = chat(pair.there, [prompt, user("Say: three")], max_tokens=1, cache_salt=str(tokens))
    assert (third.tier, third.cached) == (("store", second.cached) if tokens > 400 else ("none", 0))


def test_one_prompt_twenty_times_is_read_and_stored_once(pair: Pair) -> None:
    messages = [user(f"{filler(330, 'twenty')}\nSay: again")]
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda _: chat(pair.here, messages), range(20)))
    header = replies[0].prompt_tokens - 4
    assert sorted(reply.cached for reply in replies) == [0] + [header] * 19
    assert {reply.text for reply in replies} == {"again"}
    wait_stored(pair.node, header)
    assert sum(header <= position < header + 20 for position in stored(pair.node)) == 1


def test_an_edit_is_named_in_the_miss_on_any_node(pair: Pair) -> None:
    messages = [user(f"{filler(330, 'edit')}\nSay: a")]
    for text in ("Say: b", f"{filler(330, 'more')}\nSay: c"):
        messages += [chat(pair.here, messages).message, user(text)]
    last = chat(pair.here, messages)
    wait_stored(pair.node, last.prompt_tokens - 4)
    # Each gets an edit of its own, or the second could find what the first has just stored.
    for router, edit in ((pair.there, "Say: something else"), (pair.here, "Say: another thing")):
        messages[2] = user(edit)
        assert chat(router, messages).miss == "history changed at message 2"
    assert chat(pair.here, [*messages, last.message, user("Say: d")]).miss is None


def test_after_a_restart_the_same_prompt_and_a_longer_one_both_hit(cluster: Cluster) -> None:
    store = cluster.store()
    node = cluster.node("--fetch", "always", stores=[store])
    router = cluster.router(nodes=[node])
    prompts = [list(range(10, 110)), list(range(200, 300))]
    first = [complete(router, prompt) for prompt in prompts]
    restart(store, node, router)
    same, longer = complete(router, prompts[0]), complete(router, [*prompts[1][:-3], *range(50)])
    assert [(reply.tier, reply.cached) for reply in (same, longer)] == [("store", 96)] * 2
    assert same.tokens == first[0].tokens


def test_checkpoints_move_to_ram_and_then_are_evicted(cluster: Cluster) -> None:
    steady = cluster.router(nodes=[cluster.node()])
    small = cluster.router(nodes=[cluster.node(*least_memory(cluster), "--cache-ram", "24M")])
    prompts = [[first, *range(10, 30)] for first in range(100, 140)]
    replies = {}
    for router in (steady, small):
        for prompt in prompts[:4]:
            complete(router, prompt, 1)
        replies[router] = [complete(router, [*prompt, 7, 8]) for prompt in prompts[:4]]
    assert "ram" in {reply.tier for reply in replies[small]} <= {"ram", "vram"}
    assert [reply.bits for reply in replies[small]] == [reply.bits for reply in replies[steady]]
    for prompt in prompts[4:]:
        complete(small, prompt, 1)
    outcomes = {(reply.cached > 0, reply.miss) for reply in (complete(small, prompt, 1) for prompt in prompts[:3:-1])}
    assert outcomes == {(True, None), (False, "evicted")}


def test_an_unreachable_store_costs_only_recomputation(cluster: Cluster) -> None:
    store = cluster.store()
    store.kill()
    node = cluster.node(*EAGER, stores=[store])
    router = cluster.router(nodes=[node])
    reply = chat(router, [user("Say: alone")])
    assert (reply.text, reply.miss) == ("alone", "store unreachable")
    node.wait_for_log(f"cannot use a store.*{store.url}")
    assert chat(router, [user("Say: alone")]).tier == "vram"
