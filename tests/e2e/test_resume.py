"""A conversation outlives every process, and goes on from the store on another node, bit for bit.

At full size: python3 -m pytest tests/e2e/test_resume.py --device=cuda:0 --model=seeded:35b
"""

from cluster import TINY_MODEL, Cluster, Daemon, Router
from conversation import DEBUG, EAGER, Message, Reply, chat, filler, stored, user, wait_stored

THINKING_TOKENS = 2  # "<think>" and a line feed follow the assistant header


def opening(router: Router, tokens: int) -> list[Message]:
    """A first message of about so many tokens, whatever the vocabulary."""
    words = 200
    sample = chat(router, [user(filler(words))], max_tokens=1, cache_salt="measuring")
    text = filler(words * tokens // sample.prompt_tokens)
    return [user(f"The code for Anna is 48213.\n{text}\nSay: noted")]


def start(cluster: Cluster, name: str, *options: object) -> tuple[Daemon, Daemon, Router]:
    store = cluster.store(directory=cluster.directory / "store")
    node = cluster.node(*options, stores=[store], name=name)
    return store, node, cluster.router(nodes=[node], stores=[store])


def check_resumed(reply: Reply, previous: Reply, reference: Reply, node: str) -> None:
    assert (reply.node, reply.tier, reply.miss) == (node, "store", None)
    assert reply.cached == reference.cached >= previous.prompt_tokens - THINKING_TOKENS
    assert reply.bits == reference.bits


def test_every_process_restarts_and_another_node_goes_on_from_the_store(cluster: Cluster) -> None:
    is_tiny = cluster.model == str(TINY_MODEL)
    steady = cluster.node("--cache-ram", 0)
    router = cluster.router(nodes=[steady])
    is_full_size = not is_tiny and cluster.device != "cpu"
    messages = opening(router, 33000 if is_full_size else 1000)
    references = []
    for question in ("Say: once more", "What is the code for Anna?", "Say: unused"):
        references.append(chat(router, messages, thinking=True))
        messages += [references[-1].message, user(question)]
    assert [reply.tier for reply in references] == ["none", "vram", "vram"]
    assert references[0].prompt_tokens > 32000 or not is_full_size
    assert references[2].text == "The code for Anna is 48213." or not is_tiny
    router.stop()
    steady.stop()

    # Nothing is far enough from a stored checkpoint to be written before SIGTERM comes.
    store, node, router = start(cluster, "first", "--cache-ram", 0, "--cache-min", "1M", *DEBUG)
    first = chat(router, messages[:1], thinking=True)
    assert first.bits == references[0].bits
    assert stored(node) == []
    for daemon in (router, node, store):
        daemon.stop()

    store, node, router = start(cluster, "second", "--cache-ram", 0, *EAGER)
    second = chat(router, messages[:3], thinking=True)
    check_resumed(second, first, references[1], "second")
    wait_stored(node, second.prompt_tokens - THINKING_TOKENS)
    for daemon in (store, node, router):
        daemon.kill()

    # At full size, the node must see for itself that fetching is faster.
    store, node, router = start(cluster, "third", "--cache-ram", 0, *(() if is_full_size else EAGER))
    check_resumed(chat(router, messages[:5], thinking=True), second, references[2], "third")
