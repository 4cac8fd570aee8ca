"""Partitions, and names whose addresses change, in namespaces of the tests' own."""

import itertools
from contextlib import ExitStack

import pytest
from conversation import EAGER, stored
from namespaces import Host, Wire
from wire import CHAT, COUNTED, COUNTING, Stream, busy_node, chat, content, join_chunks, status, wait_for_nodes

pytestmark = pytest.mark.tiny


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def home(cleanup):
    """The host that the test itself is on."""
    host = Host(cleanup)
    cleanup.enter_context(host.entered())
    return host


def test_partitions_cost_no_request_and_heal(home, cleanup, cluster, tmp_path):
    (tmp_path / "key").write_text("0123456789abcdef" * 2)
    sealed, numbers = ("--cluster-key", tmp_path / "key"), itertools.count()
    store = cluster.store(*sealed, "--listen", "tcp://0.0.0.0:7001", port=7001)
    nodes, to_router, to_store, urls = {}, {}, {}, []
    for name in "ab":
        host = Host(cleanup)
        to_router[name], to_store[name] = (Wire(next(numbers), (home, host)) for _ in range(2))
        urls.append(f"tcp://{to_router[name].address(host)}:7101")
        options = [*sealed, *EAGER, "--threads", 1, "--listen", "tcp://0.0.0.0:7101"]
        with host.entered():
            stores = [f"tcp://{to_store[name].address(home)}:7001"]
            nodes[name] = cluster.node(*options, stores=stores, name=name, port=7101, wait=False)
    router = cluster.router(*sealed, nodes=urls)
    wait_for_nodes(router, 2)

    # The stream loses its node, and the node that it moves to has just lost the store.
    events = iter(Stream(router, CHAT, COUNTING))
    chunks = [next(events) for _ in range(5)]
    first = busy_node(router)
    second = "b" if first == "a" else "a"
    nodes[first].freeze()  # so that the reply cannot end before the cut
    to_router[first].cut()
    to_store[second].cut()
    nodes[first].thaw()
    chunks += events
    assert join_chunks(chunks)["content"] == COUNTED
    assert (chunks[-1]["baton"]["node"], chunks[-1]["baton"]["failovers"]) == (second, 1)
    assert f"node {first} is gone" in router.log and "did not answer" in router.log
    nodes[second].wait_for_log("cannot use a store.*did not answer")
    reply = chat(router, "Say: cut off")
    assert (content(reply), reply["baton"]["miss"]) == ("cut off", "store unreachable")

    to_router[first].heal()
    to_store[second].heal()
    wait_for_nodes(router, 2)
    nodes[second].wait_for_log("the store .* is reachable")
    for number in range(100):
        reply = chat(router, f"Say: healed {number}")
        if reply["baton"]["node"] == second:
            break
    assert reply["baton"]["node"] == second
    position = reply["usage"]["prompt_tokens"] - 4
    nodes[second].wait_for(lambda: position in stored(nodes[second]), "a write")
    nodes[second].kill()
    reply = chat(router, f"Say: healed {number}")
    assert (reply["baton"]["node"], reply["baton"]["tier"]) == (first, "store") and store.running


def test_nodes_and_stores_are_followed_through_their_names(home, cluster, tmp_path):
    hosts = tmp_path / "hosts"

    def publish(*numbers):
        with hosts.open("a+") as file:  # the mount would not follow a new file
            file.truncate(0)
            file.write("".join(f"127.0.0.{number} fleet.test\n" for number in numbers))

    def start(number):
        store = cluster.store("--listen", f"tcp://127.0.0.{number}:7001", wait=False)
        options = [*EAGER, "--listen", f"tcp://127.0.0.{number}:7101"]
        return store, cluster.node(*options, stores=["tcp://fleet.test:7001"], name=f"n{number}", wait=False)

    publish(2)
    mount = f'mount --bind {hosts} /etc/hosts && RESOLV_MULTI=on exec "$@"'
    cluster.wrapper = ["unshare", "--mount", "sh", "-c", mount, "-"]
    old_store, old_node = start(2)
    started = [start(number) for number in (3, 4)]
    router = cluster.router(nodes=["tcp://fleet.test:7101"])
    assert chat(router, "Say: before")["baton"]["node"] == "n2"

    for daemon in (old_node, *(node for _, node in started)):
        daemon.wait_for_log("listening")
    publish(3, 4)
    old_node.stop()
    old_store.stop()
    router.wait_for(lambda: [node["name"] for node in status(router)["nodes"]] == ["n3", "n4"], "the new nodes")
    for _, node in started:
        node.wait_for_log("the store tcp://127.0.0.2:7001 has left DNS")
    texts = (f"Say: {number}" for number in itertools.count())

    def is_written_to_both():
        chat(router, next(texts))
        listings = (cluster.run("cache", "ls", "--json", "--store", f"tcp://127.0.0.{n}:7001").stdout for n in (3, 4))
        return all('"key"' in listing for listing in listings)

    router.wait_for(is_written_to_both, "checkpoints in the new stores")
