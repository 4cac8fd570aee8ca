"""Placement, failover and drain."""

import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import HOST, PATIENCE_S, TINY_MODEL, free_port, wait_until
from conversation import user
from wire import (
    CHAT,
    COUNTED,
    COUNTING,
    ENDLESS,
    USAGE,
    Stream,
    busy_node,
    cached,
    chat,
    chat_body,
    content,
    function,
    join_chunks,
    metrics,
    post,
    status,
    summary,
    wait_for_nodes,
)

pytestmark = pytest.mark.tiny
TOKENS = "generated_tokens"
SYSTEM = {"role": "system", "content": "You are an agent."}


def start_nodes(cluster, count, *options, stores=()):
    nodes = {
        name: cluster.node("--threads", 1, *options, name=name, stores=stores, wait=False) for name in "abcd"[:count]
    }
    router = cluster.router(nodes=nodes.values())
    wait_for_nodes(router, count)
    return nodes, router


def converse(routers, questions):
    """Returns the node of each turn."""
    messages, visited = [SYSTEM], []
    for turn, question in enumerate(questions):
        messages.append(user(question))
        reply = chat(routers[turn % len(routers)], messages, max_tokens=1)
        messages.append(reply["choices"][0]["message"])
        visited.append(reply["baton"]["node"])
    return visited


@pytest.mark.parametrize("opening", ["Say: {}", "Begin."])
def test_conversations_spread_evenly_and_stay_put(cluster, opening):
    _, router = start_nodes(cluster, 4)
    visits = [converse([router], [opening.format(number), f"Say: {number}"]) for number in range(200)]
    assert all(len(set(visited)) == 1 for visited in visits)
    assert max(Counter(visited[0] for visited in visits).values()) <= 1.25 * 200 / 4


def test_two_routers_agree(cluster):
    nodes, router = start_nodes(cluster, 3)
    other = cluster.router(nodes=reversed(nodes.values()))
    wait_for_nodes(other, 3)
    visits = [converse([router, other], [f"Say: {number}", "Say: b", "Say: c"]) for number in range(12)]
    assert all(len(set(visited)) == 1 for visited in visits) and len({visited[0] for visited in visits}) > 1
    # With one opening for all, the hash names one node. Those that the first router sends elsewhere must be followed.
    visits = [converse([router, other], ["Begin.", f"Say: {number}"]) for number in range(24)]
    assert sum(first == second != visits[0][0] for first, second in visits) >= 4
    with ThreadPoolExecutor(8) as pool:
        said = pool.map(lambda number: content(chat([router, other][number % 2], f"Say: {number}")), range(24))
        assert list(said) == [str(number) for number in range(24)]


def test_a_node_may_start_late_and_restart(cluster):
    port = free_port()
    router = cluster.router(nodes=[f"tcp://localhost:{port}"], wait=False)
    router.wait_for_log("listening")
    assert router.request("GET", "/health").status == 503
    assert router.request("POST", CHAT, chat_body("Say: hi")).status == 503
    node = cluster.node(port=port)
    router.wait_ready()
    assert status(router)["nodes"][0]["url"] == f"tcp://{HOST}:{port}"
    node.kill()
    wait_for_nodes(router, 0)
    refused = router.request("POST", CHAT, chat_body("Say: hi", stream=True))
    assert refused.status == 503 and "No node is ready" in refused.json()["error"]["message"]
    node.start()
    router.wait_ready()
    assert content(chat(router, "Say: hi")) == "hi"


def test_models_are_chosen_by_name_and_weights_are_never_mixed(cluster, tmp_path):
    changed, renamed = tmp_path / "changed" / TINY_MODEL.name, tmp_path / "other.gguf"
    changed.parent.mkdir()
    weights = bytearray(TINY_MODEL.read_bytes())
    weights[len(weights) // 2] ^= 1
    changed.write_bytes(weights)
    first, second = cluster.node(name="first"), cluster.node(name="second", model=changed)
    router = cluster.router(nodes=[first, second])
    wait_until(lambda: [node["state"] for node in status(router)["nodes"]] == ["ready", "unused"], "both nodes")
    assert {chat(router, f"Say: {number}")["baton"]["node"] for number in range(12)} == {"first"}

    (name,) = (model.id for model in router.client.models.list())
    renamed.write_bytes(TINY_MODEL.read_bytes().replace(name.encode(), name.upper().encode(), 1))
    both = cluster.router(nodes=[first, cluster.node(name="third", model=renamed)])
    wait_for_nodes(both, 2)
    names = [model.id for model in both.client.models.list()]
    assert [chat(both, "Say: hi", model=name)["baton"]["node"] for name in names] == ["first", "third"]
    refused = both.request("POST", CHAT, chat_body("Say: hi"))
    assert (refused.status, refused.json()["error"]["code"]) == (404, "model_not_found")


WORDS = "東京 naïve 🙂 déjà vu"
PHRASES = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 20, "maxItems": 20}
LONG_REPLIES = {
    "characters and calls": chat_body(
        "\n".join([f"Call note with a={WORDS} | b=17"] * 4),
        tools=[function("note", a={"type": "string"}, b={"type": "integer"})],
    ),
    "JSON": chat_body(
        "Tell a story.",
        response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": PHRASES}},
        chat_template_kwargs={"enable_thinking": True},
    ),
    "sampling": chat_body("Tell a story.", temperature=1, seed=3, presence_penalty=0.5),
}


@pytest.mark.parametrize("kind", LONG_REPLIES)
def test_a_reply_goes_on_from_any_token(cluster, kind):
    node = cluster.node("--threads", 1, "--draft", 0)
    router = cluster.router("--failover-wait", "2m", nodes=[node])
    body = LONG_REPLIES[kind] | USAGE
    whole = router.request("POST", CHAT, body).json()

    def runs_on():
        """Waits for another token, or for the reply's end. Returns whether it is still running."""
        before = now = status(router)
        deadline = time.monotonic() + PATIENCE_S
        while (live := now["tenants"][0]["running"] + now["tenants"][0]["waiting"]) and now[TOKENS] == before[TOKENS]:
            assert time.monotonic() < deadline, "gave up waiting for a token"
            time.sleep(0.005)
            now = status(router)
        return live

    def interrupted_often():
        stream = Stream(router, CHAT, body)
        for _ in range(5):
            if runs_on():
                node.kill()
                node.start()
        chunks = list(stream)
        assert join_chunks(chunks) == summary(whole["choices"][0])
        assert chunks[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
        return metrics(router)["failovers_total"] >= 5

    wait_until(interrupted_often, "five kills in the middle of a reply")


@pytest.mark.parametrize("fault", ["kill", "freeze", "terminate", "drain"])
def test_a_stream_moves_to_another_node(cluster, fault):
    nodes, router = start_nodes(cluster, 2, "--drain-grace", "0", stores=[cluster.store()])
    stream = Stream(router, CHAT, COUNTING)
    events = iter(stream)
    chunks = [next(events) for _ in range(5)]
    name = busy_node(router)
    if fault == "drain":
        assert router.request("POST", "/admin/drain", {"node": name}).status == 200
    else:
        {"kill": nodes[name].kill, "freeze": nodes[name].freeze, "terminate": nodes[name].process.terminate}[fault]()
    chunks += events
    reply = join_chunks(chunks)
    assert reply["content"] == COUNTED
    assert chunks[-1]["usage"]["completion_tokens"] == len(reply["token_ids"])
    assert chunks[-1]["baton"]["node"] != name and chunks[-1]["baton"]["failovers"] == 1
    if fault == "freeze":
        nodes[name].thaw()
        wait_for_nodes(router, 2)
    elif fault != "kill":
        assert nodes[name].wait_exit() == 0


# faulty_node takes the CPU for a card, which hangs at SIGUSR1 and faults at SIGUSR2.
@pytest.mark.parametrize(("order", "cause"), [(signal.SIGUSR1, "--step-timeout"), (signal.SIGUSR2, "the card's fault")])
def test_a_node_whose_card_hangs_or_faults_exits_and_its_stream_goes_on(cluster, order, cause):
    node, port = cluster.fake_node("faulty_node"), free_port()
    router = cluster.router("--failover-wait", "2m", nodes=[node, f"tcp://{HOST}:{port}"])
    events = iter(Stream(router, CHAT, COUNTING))
    chunks = [next(events) for _ in range(5)]
    node.process.send_signal(order)
    cluster.node(port=port, wait=False)
    assert node.wait_exit() == 1 and "the device is lost" in node.log and cause in node.log
    chunks += events
    assert join_chunks(chunks)["content"] == COUNTED and chunks[-1]["baton"]["failovers"] == 1


def test_a_node_exits_when_its_card_hangs_in_a_copy(cluster):
    node = cluster.fake_node("faulty_node")
    router = cluster.router("--failover-wait", "0", nodes=[node])
    bodies = [{"prompt": [first, *range(10, 30)], "max_tokens": 1} for first in range(100, 132)]
    for body in bodies:
        post(router, "/v1/completions", body)
    router.wait_for(lambda: status(router)["nodes"][0]["figures"].get("ram_used_bytes"), "checkpoints in RAM")
    node.process.send_signal(signal.SIGUSR1)
    assert router.request("POST", "/v1/completions", bodies[0]).status == 503
    assert node.wait_exit() == 1 and "--step-timeout" in node.log


def test_a_stream_with_nowhere_to_go_ends_with_an_error(cluster):
    node = cluster.node()
    router = cluster.router("--failover-wait", "100ms", nodes=[node])
    events = iter(Stream(router, "/v1/completions", ENDLESS))
    next(events)
    node.kill()
    assert "lost its node" in list(events)[-1]["error"]["message"]


def test_a_request_that_keeps_killing_nodes_is_given_up(cluster):
    nodes, router = start_nodes(cluster, 4)
    stream = Stream(router, "/v1/completions", {"prompt": [5] * 100_000})
    for left in 3, 2, 1:
        nodes[busy_node(router)].kill()
        wait_for_nodes(router, left)
    assert "given up" in list(stream)[-1]["error"]["message"]
    assert content(chat(router, "Say: alive")) == "alive"


def test_sigterm_lets_requests_end_for_a_time(cluster):
    router = cluster.router("--stop-wait", "2s", nodes=[cluster.node("--slots", 2)])
    endless = iter(Stream(router, "/v1/completions", ENDLESS))
    next(endless)
    short = Stream(router, CHAT, chat_body("Count from 1 to 3."))
    router.process.terminate()
    assert join_chunks(list(short))["content"] == "1, 2, 3."
    wait_until(lambda: not router.listens(), "the port to close")
    assert "shutting down" in list(endless)[-1]["error"]["message"]
    assert router.wait_exit() == 0


def test_an_operator_sees_and_drains_the_fleet(cluster):
    nodes, router = start_nodes(cluster, 2)
    replies = [chat(router, "Call ping", tools=[function("ping")]) for _ in range(2)]
    counted = metrics(router)
    assert counted['requests_total{status="200"}'] == counted["time_to_first_token_seconds_count"] == 2
    assert counted['cache_lookups_total{tier="vram"}'] == counted['cache_lookups_total{tier="none"}'] == 1
    assert counted["generated_tokens_total"] == sum(reply["usage"]["completion_tokens"] for reply in replies)
    assert counted['tool_calls_total{result="good"}'] == 2 and counted['node_ready{node="a"}'] == 1

    assert "No node named 'z'" in cluster.run("drain", "z", "--url", router.url, status=1).stderr
    cluster.run("drain", "a", "--url", router.url)
    assert nodes["a"].wait_exit() == 0
    rows = [line.split() for line in cluster.run("status", "--url", router.url).stdout.splitlines()]
    assert [row[:2] for row in rows[1:3]] == [["a", "down"], ["b", "ready"]]
    assert cluster.report("status", "--url", router.url)["tiers"]["vram"]["requests"] == 1


def test_an_admin_makes_nodes_forget(cluster):
    router = cluster.router(nodes=[cluster.node()])
    chat(router, "Say: hi")
    assert router.request("POST", "/admin/forget", {"key": "xyz"}).status == 400
    assert router.request("POST", "/admin/forget", {"model": "another"}).json() == {"nodes": 0}
    assert cached(chat(router, "Say: hi")) > 0
    assert router.request("POST", "/admin/forget", {}).json() == {"nodes": 1}
    wait_until(lambda: status(router)["nodes"][0]["figures"]["checkpoints"] == 0, "the node to forget")
    assert cached(chat(router, "Say: hi")) == 0


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_status_page_draws_the_fleet(cluster, tmp_path):
    router = cluster.router(nodes=[cluster.node(name="<b>one")])
    chat(router, "Say: hi")
    options = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    options += [f"--user-data-dir={tmp_path}", "--virtual-time-budget=2500", "--dump-dom", router.url]
    page = subprocess.run(["chromium", *options], capture_output=True, text=True, timeout=PATIENCE_S).stdout
    assert "1 of 1 nodes ready" in page and "<td>&lt;b&gt;one</td><td>ready</td>" in page
    assert page.count("<svg") == 4 and '<path d="M' in page
