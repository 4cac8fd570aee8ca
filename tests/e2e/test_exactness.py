"""A hit never changes an answer: it gives the tokens of a cold run, and the bits of a run that was never saved."""

import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from cluster import TINY_MODEL, Cluster, Router, restart
from conversation import EAGER, Reply, chat, complete, filler, stored, user

pytestmark = pytest.mark.tiny

STEP_TOKENS = 128
ROUNDING = 0.02  # of a log-probability, when a prompt is cut into other steps


@pytest.fixture(scope="module")
def cold(module_cluster: Cluster) -> Router:
    return module_cluster.router(nodes=[module_cluster.node("--no-state-cache")])


@pytest.fixture(scope="module")
def warm(module_cluster: Cluster) -> Router:
    return module_cluster.router(nodes=[module_cluster.node("--step-tokens", STEP_TOKENS, "--slots", 4)])


@pytest.fixture(scope="module")
def text(expected: Any) -> list[int]:
    return list(next(case["ids"] for case in expected["cases"] if case["name"] == "story-1025"))


def check_same(reply: Reply, reference: Reply) -> None:
    assert (reference.tier, reference.cached) == ("none", 0)
    assert reply.tokens == reference.tokens
    likely = [pair for pair in zip(reply.logprobs, reference.logprobs, strict=True) if pair[1] > -5]
    assert max(abs(got - wanted) for got, wanted in likely) < ROUNDING


def story(text: list[int], length: int) -> list[int]:
    """A prompt of any length that ends where the next tokens are no near ties."""
    return text[: length - 40] + text[-40:]


@pytest.mark.parametrize("size", [64, STEP_TOKENS, 256, 256 + 4, 512 + 4])
def test_prompts_around_block_and_step_sizes_sent_twice(cold: Router, warm: Router, text: list[int], size: int) -> None:
    for length in (size - 1, size, size + 1):
        prompt = story(text, length)
        reference = complete(cold, prompt)
        for cached in (0, length - 4):
            reply = complete(warm, prompt, cache_salt=str(length))
            assert reply.cached == cached
            check_same(reply, reference)


def test_short_tails_after_a_restore(cold: Router, warm: Router, text: list[int]) -> None:
    prompt = story(text, 266)
    reference = complete(cold, prompt)
    for tail in (*range(1, 17), 63, 64, 65):
        complete(warm, [*prompt[:-tail], 1, 2, 3, 4], 1, cache_salt=f"tail {tail}")
        reply = complete(warm, prompt, cache_salt=f"tail {tail}")
        assert reply.cached == len(prompt) - tail
        check_same(reply, reference)


def test_saving_and_restoring_at_every_position_keeps_the_bits(cluster: Cluster, text: list[int]) -> None:
    store = cluster.store()
    nodes = [cluster.node(*EAGER, stores=[store]) for _ in range(2)]
    saver, restorer = (cluster.router(nodes=[node]) for node in nodes)
    steady = cluster.router(nodes=[cluster.node()])
    prompt = text[-24:]
    positions = range(1, len(prompt))
    for position in positions:
        for router in (saver, steady):
            complete(router, [*prompt[:position], 1, 2, 3, 4], 1, cache_salt=str(position))
    nodes[0].stop()
    for position in positions:
        reply, reference = (complete(router, prompt, cache_salt=str(position)) for router in (restorer, steady))
        assert (reply.tier, reply.cached, reference.cached) == ("store", position, position)
        assert reply.bits == reference.bits


def test_facts_all_through_a_long_prompt_survive_a_restart(cluster: Cluster, cold: Router) -> None:
    codes = {"Anna": 48213, "Boris": 90417, "Clara": 15582, "David": 73069}
    facts = "\n".join(f"The code for {name} is {code}.\n{filler(70, name)}" for name, code in codes.items())
    store = cluster.store()
    node = cluster.node(*EAGER, stores=[store])
    router = cluster.router(nodes=[node])
    messages = [user(f"{facts}\nSay: noted")]
    first = chat(router, messages)
    restart(store, node, router)
    for name, code in codes.items():
        question = [*messages, first.message, user(f"What is the code for {name}?")]
        reply = chat(router, question)
        assert (reply.text, reply.cached) == (f"The code for {name} is {code}.", first.prompt_tokens - 4)
        check_same(reply, chat(cold, question))


def test_a_damaged_store_gives_a_named_miss_and_the_cold_answer(
    cluster: Cluster, cold: Router, text: list[int]
) -> None:
    directory = cluster.directory / "store"
    store = cluster.store(directory=directory)
    prompt = story(text, 300)
    node = cluster.node(*EAGER, stores=[store])
    complete(cluster.router(nodes=[node]), prompt, 1)
    node.stop()
    store.stop()
    # Only the pieces are dense enough to have no run of zeros around a byte.
    path = max(directory.iterdir(), key=lambda file: file.stat().st_size)
    data = bytearray(path.read_bytes())
    for page in range(0, len(data), 4096):
        if b"\0\0\0\0" not in data[page : page + 4096]:
            data[page + 2048] ^= 1
    path.write_bytes(data)
    store.start()
    reply = complete(cluster.router(nodes=[cluster.node(*EAGER, stores=[store])]), prompt)
    assert (reply.cached, reply.miss) == (0, "corrupt piece")
    check_same(reply, complete(cold, prompt))


def embedding_offset(model: bytes, token: int) -> int:
    """Of the first scale in a token's Q8_0 row."""
    name = b"token_embd.weight"
    place = model.index(name) - 8
    offsets = {}
    while 0 < (length := struct.unpack_from("<Q", model, place)[0]) < 64:  # the table of tensors, to its end
        (dimensions,) = struct.unpack_from("<I", model, place + 8 + length)
        end = place + 8 + length + 4 + 8 * dimensions + 4 + 8
        offsets[model[place + 8 : place + 8 + length]] = struct.unpack_from("<Q", model, end - 8)[0]
        place = end
    return int(-(-place // 32) * 32 + offsets[name] + token * (256 // 32 * 34))


def altered_model(path: Path, token: int, scale: bytes) -> Path:
    model = bytearray(TINY_MODEL.read_bytes())
    offset = embedding_offset(bytes(model), token)
    model[offset : offset + len(scale)] = scale
    path.write_bytes(model)
    return path


def test_a_nan_fails_one_request_and_nothing_of_it_is_stored(cluster: Cluster, cold: Router, text: list[int]) -> None:
    poison = next(token for token in range(100, 1000) if token not in text)
    model = altered_model(cluster.directory / "nan.gguf", poison, struct.pack("<e", float("nan")))
    store = cluster.store()
    node = cluster.node(*EAGER, stores=[store], model=model)
    router = cluster.router(nodes=[node])
    healthy = story(text, 100)
    body = {"model": "any", "prompt": [*text[:150], poison, *text[:150]], "max_tokens": 4}
    with ThreadPoolExecutor(2) as pool:
        beside = pool.submit(complete, router, healthy, 30)
        failed = pool.submit(router.request, "POST", "/v1/completions", body).result()
    assert failed.status == 500 and "NaN" in failed.text
    check_same(beside.result(), complete(cold, healthy, 30))
    # Its blocks and states are used again.
    check_same(complete(router, story(text, 101), 30), complete(cold, story(text, 101), 30))
    node.stop()
    assert max(stored(node)) < 150


def test_other_weights_or_another_kv_type_miss_and_the_first_hit_again(cluster: Cluster, text: list[int]) -> None:
    store = cluster.store()
    path = cluster.directory / "model.gguf"
    prompt = story(text, 100)

    def ask(scale: bytes, *options: object) -> tuple[str, str | None]:
        node = cluster.node(*EAGER, *options, stores=[store], model=altered_model(path, 1023, scale))
        router = cluster.router(nodes=[node])
        reply = complete(router, prompt)
        router.stop()
        node.stop()
        return reply.tier, reply.miss

    assert ask(b"\1") == ("none", None)
    assert ask(b"\2") == ("none", "other weights or KV type")
    assert ask(b"\1", "--kv", "f16") == ("none", "other weights or KV type")
    assert ask(b"\1") == ("store", None)
