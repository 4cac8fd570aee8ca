"""Conversations whose answers are known, while nodes and stores are killed, frozen and restarted.

The full run: pytest -s tests/e2e/test_chaos.py --chaos-turns=10000
"""

import itertools
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from cluster import wait_until
from conversation import DEBUG, user
from wire import CHAT, Stream, cached, chat, chat_body, content, join_chunks, metrics, wait_for_nodes

pytestmark = pytest.mark.tiny
CLIENTS, TURNS_PER_FAULT, TURNS_PER_CONVERSATION = 8, 50, 8
FULL_RUN_FAULTS = 200
NODE_OPTIONS = ("--threads", 1, "--vram", "200M", "--drain-grace", "0")
FREEZE_S = 3  # longer than --node-timeout
HEADER_TOKENS = 4  # that end a prompt without thinking, and that the next turn leaves out
WORDS = ["green", "city", "forest", "map", "bell", "night", "door", "sky", "river", "été", "東京", "42", "small", "old"]
FAULTS = [("node", "kill"), ("store", "kill"), ("node", "stop"), ("node", "freeze"), ("store", "freeze")]


def script(rng):
    """The questions of a conversation, each with its answer. The last needs what the first said."""
    fact = f"The code for Alice is {rng.randrange(10000, 100000)}."
    yield fact, "OK."
    for _ in range(TURNS_PER_CONVERSATION - 2):
        text = " ".join(rng.sample(WORDS, 6))
        yield f"Say: {text}", text
    yield "What is the code for Alice?", fact


def converse(routers, judge, rng, turns):
    messages, reusable = [], 0
    for question, answer in script(rng):
        messages.append(user(question))
        chunks = list(Stream(rng.choice(routers), CHAT, chat_body(messages, stream_options={"include_usage": True})))
        assert "usage" in chunks[-1], chunks[-1]
        # The model itself errs now and then. It must do so on a node that has no cache and is never harmed, too.
        said = join_chunks(chunks)["content"]
        assert said == answer or said == content(chat(judge, messages)), (messages, chunks[-1])
        turns.append((reusable, min(cached(chunks[-1]), reusable), chunks[-1]["baton"]["failovers"] > 0))
        reusable = chunks[-1]["usage"]["prompt_tokens"] - HEADER_TOKENS
        messages.append({"role": "assistant", "content": answer})


def harm(daemon, fault):
    getattr(daemon, fault)()
    if fault == "freeze":
        time.sleep(FREEZE_S)
        daemon.thaw()
    else:
        daemon.start()


def footprint(router):
    """Open descriptors, and resident megabytes."""
    process = Path(f"/proc/{router.process.pid}")
    pages = int((process / "statm").read_text().split()[1])
    return len(os.listdir(process / "fd")), pages * os.sysconf("SC_PAGE_SIZE") >> 20


@contextmanager
def clients_of(cluster, routers, turns):
    """Keeps conversations going, and gives a function that waits until there have been so many turns."""
    judge = cluster.router(nodes=[cluster.node("--threads", 1, "--no-state-cache", wait=False)])
    is_over = False

    def client(number):
        rng = random.Random(number)
        while not is_over:
            converse(routers, judge, rng, turns)

    def wait_for_turns(count):
        wait_until(lambda: len(turns) >= count or any(client.done() for client in clients), f"turn {count}")
        for client in clients:
            assert not client.done(), client.result()

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, number) for number in range(CLIENTS)]
        try:
            yield wait_for_turns
        finally:
            is_over = True
    for client in clients:
        client.result()


def test_no_request_fails_and_no_answer_is_wrong(cluster, pytestconfig):
    stores = [cluster.store("--capacity", "500M") for _ in range(3)]
    nodes = [cluster.node(*NODE_OPTIONS, stores=stores) for _ in range(4)]
    routers = [cluster.router(*DEBUG, nodes=nodes) for _ in range(2)]
    fault_count = pytestconfig.getoption("chaos_turns") // TURNS_PER_FAULT
    turns, footprints, rng = [], [], random.Random(0)
    with clients_of(cluster, routers, turns) as wait_for_turns:
        for number, (kind, fault) in zip(range(fault_count), itertools.cycle(FAULTS)):
            for router in routers:
                wait_for_nodes(router, len(nodes))
            footprints.append(footprint(routers[0]))
            harm(rng.choice(nodes if kind == "node" else stores), fault)
            wait_for_turns((number + 1) * TURNS_PER_FAULT)

    reusable, reused, moved = map(sum, zip(*turns, strict=True))
    in_mid_reply = sum(len(re.findall(r"has left node \S+ after [1-9]", router.log)) for router in routers)
    print(f"{len(turns)} turns, {fault_count} faults, {moved} replies moved, {in_mid_reply} moves in mid-reply")
    print(f"{reused / reusable:.1%} of reusable tokens cached")
    print("a router's descriptors and megabytes:", footprints[:: len(footprints) // 5 + 1], footprints[-1])
    assert moved >= fault_count // 2 and reused >= 0.9 * reusable
    assert footprints[-1][0] <= footprints[0][0] + 2 * CLIENTS
    if fault_count >= FULL_RUN_FAULTS:
        assert in_mid_reply >= 100 and footprints[-1][1] <= 1.1 * footprints[fault_count // 2][1] + 1


def test_a_rolling_restart_fails_no_request(cluster):
    stores = [cluster.store() for _ in range(2)]
    nodes = [cluster.node(*NODE_OPTIONS, stores=stores) for _ in range(2)]
    router, turns = cluster.router(nodes=nodes), []
    with clients_of(cluster, [router], turns) as wait_for_turns:
        for daemon in (*stores, *nodes):
            wait_for_nodes(router, len(nodes))
            wait_for_turns(len(turns) + TURNS_PER_FAULT)
            harm(daemon, "stop")
    reusable, reused, _ = map(sum, zip(*turns, strict=True))
    assert reused >= 0.9 * reusable and metrics(router)['requests_total{status="200"}'] == len(turns)
