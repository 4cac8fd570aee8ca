"""`baton store` as a process, and `baton cache`."""

import hashlib
import random
import re
import shutil
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cluster import ROOT, Cluster, repeated, wait_until
from conversation import EAGER, complete, stored, wait_stored
from wire import metrics

pytestmark = pytest.mark.tiny


def tokens(count, seed):
    return random.Random(seed).choices(range(10, 200), k=count)


def cache(cluster, *arguments, status=0):
    return cluster.report("cache", *arguments, status=status)


def keys(cluster, *arguments):
    return {entry["key"] for entry in cache(cluster, "ls", *arguments)}


TRUNK = tokens(300, "trunk")
PROMPTS = [TRUNK, TRUNK + tokens(100, "left"), TRUNK + tokens(290, "right")]


@pytest.fixture(scope="module")
def original(module_cluster: Cluster) -> Path:
    """A stopped store's directory, with a conversation that forks."""
    directory = module_cluster.directory / "original"
    store = module_cluster.store(directory=directory)
    node = module_cluster.node(*EAGER, stores=[store])
    router = module_cluster.router(nodes=[node])
    for prompt in PROMPTS:
        complete(router, prompt, max_tokens=1)
        wait_stored(node, len(prompt))
    for daemon in router, node, store:
        daemon.stop()
    return directory


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_stats_ls_tree_and_show_agree(cluster, directory):
    stats, entries = cache(cluster, "stats", "--dir", directory), cache(cluster, "ls", "--dir", directory)
    assert stats["checkpoints"] == len(entries) == stats["groups"][0]["checkpoints"]
    assert stats["logical_bytes"] == sum(entry["bytes"] for entry in entries)
    assert stats["sharing"] > 1 and stats["compression"] > 1
    longest = cache(cluster, "ls", "--dir", directory, "--sort", "tokens", "--limit", 1)
    assert [entry["tokens"] for entry in longest] == [590]
    assert keys(cluster, "--dir", directory, "--model", longest[0]["fingerprint"][:12]) == {e["key"] for e in entries}
    for narrowed in ("--tenant", "ann"), ("--model", "another"), ("--older-than", "1d"):
        assert not keys(cluster, "--dir", directory, *narrowed)

    tree = {entry["key"]: entry for entry in cache(cluster, "tree", "--dir", directory)}
    line = [tree[longest[0]["key"]]]
    while line[-1]["parent"]:
        line.append(tree[line[-1]["parent"]])
    assert {300, 590} <= {entry["tokens"] for entry in line} and 400 not in {entry["tokens"] for entry in line}
    assert "└─ " in cluster.run("cache", "tree", "--dir", directory).stdout

    short = longest[0]["key"][:12]
    shown = cache(cluster, "show", short, "--dir", directory)
    assert sum(piece["bytes"] for piece in shown["pieces"]) == shown["bytes"]
    for action in ["ls"], ["show", short]:
        assert short in cluster.run("cache", *action, "--dir", directory).stdout

    store = cluster.store(directory=directory)  # the directory can be read beside its store, but not changed
    assert keys(cluster, "--store", store.url) == keys(cluster, "--dir", directory) == set(tree)
    assert "sharing" in cluster.run("cache", "stats", "--store", store.url).stdout
    assert "in use" in cluster.run("cache", "rm", "--all", "--dir", directory, status=1).stderr


def test_keys_are_as_the_manual_defines_them(cluster, directory):
    entry = next(entry for entry in cache(cluster, "ls", "--dir", directory) if entry["tokens"] == 300)
    pieces = cache(cluster, "show", entry["key"], "--dir", directory)["pieces"]
    state_bytes = sum(piece["bytes"] for piece in pieces if piece["kind"] == "state")

    def field(data):
        return struct.pack("<Q", len(data)) + data

    root = field(b"root") + field(b"") + field(b"") + struct.pack("<Q", 1) + field(bytes.fromhex(entry["fingerprint"]))
    root += field(entry["kv"].encode()) + struct.pack("<QQ", state_bytes, (entry["bytes"] - state_bytes) // 300)
    key = hashlib.sha256(root).digest()
    for run in TRUNK[:256], TRUNK[256:]:
        key = hashlib.sha256(key + struct.pack(f"<{len(run)}i", *run)).digest()
    assert key.hex() == entry["key"]


def test_an_export_moves_to_other_stores_and_a_cut_one_is_refused(cluster, directory, tmp_path):
    file, all_keys = tmp_path / "all.baton", keys(cluster, "--dir", directory)
    assert cache(cluster, "export", file, "--dir", directory)["checkpoints"] == len(all_keys)
    assert file.stat().st_mode & 0o077 == 0
    assert file.stat().st_size < cache(cluster, "stats", "--dir", directory)["stored_bytes"] * 1.01
    stores = [cluster.store() for _ in range(3)]
    places = repeated("--store", stores)
    cache(cluster, "rm", "--all", *places)  # an earlier removal does not apply to an import
    cache(cluster, "import", file, *places)
    assert {entry["key"]: len(entry["stores"]) for entry in cache(cluster, "ls", *places)} == dict.fromkeys(all_keys, 2)
    reply = complete(cluster.router(nodes=[cluster.node(*EAGER, stores=stores)]), [*PROMPTS[2], 11])
    assert (reply.tier, reply.cached) == ("store", 590)

    file.write_bytes(file.read_bytes()[:-1000])
    assert "cut short" in cluster.run("cache", "import", file, "--dir", tmp_path / "new", status=1).stderr
    assert "not a file of" in cluster.run("cache", "import", directory / "FORMAT", *places, status=1).stderr


def test_an_import_that_a_home_refuses_says_so(cluster, directory, tmp_path):
    file, all_keys = tmp_path / "all.baton", keys(cluster, "--dir", directory)
    cache(cluster, "export", file, "--dir", directory)
    places = ["--store", cluster.store().url, "--store", cluster.store("--capacity", "1M").url]
    result = cluster.run("cache", "import", file, *places, status=1)
    assert "fewer copies than --replicas" in result.stderr and "--capacity" in result.stderr
    assert keys(cluster, *places[:2]) == all_keys


def test_an_export_of_the_first_release_still_imports(cluster, tmp_path):
    cache(cluster, "import", ROOT / "tests/formats/export-1.baton", "--dir", tmp_path / "new")
    entries = cache(cluster, "ls", "--dir", tmp_path / "new", "--sort", "tokens")
    assert [(entry["tenant"], entry["tokens"]) for entry in entries] == [("ann", 600), ("ann", 300)]


def test_verify_finds_damage_and_repairs_it_from_a_replica(cluster, directory, tmp_path):
    file, spare = tmp_path / "all.baton", tmp_path / "spare"
    cache(cluster, "export", file, "--dir", directory)
    cache(cluster, "import", file, "--dir", spare)
    assert cache(cluster, "verify", "--dir", directory)[0]["damaged_checkpoints"] == []
    data, sample = directory / "checkpoints.mdb", file.read_bytes()[1000:1064]
    data.write_bytes(data.read_bytes().replace(sample, bytes(64)))
    damaged = cache(cluster, "verify", "--dir", directory, status=1)[0]["damaged_checkpoints"]
    assert damaged and cache(cluster, "export", file, "--dir", directory, status=1)["left_out"] == len(damaged)
    places = ["--store", cluster.store(directory=directory).url, "--store", cluster.store(directory=spare).url]
    assert [report["restored"] for report in cache(cluster, "verify", "--repair", *places)] == [len(damaged), 0]
    cluster.run("cache", "verify", *places)
    assert keys(cluster, *places[:2]) == keys(cluster, *places[2:])


@pytest.mark.parametrize(("harm", "kind"), [("missing", "state"), ("cut", "block")])
def test_a_missing_or_cut_piece_gives_an_older_checkpoint_and_a_named_miss(cluster, directory, harm, kind):
    longest = cache(cluster, "ls", "--dir", directory, "--sort", "tokens", "--limit", 1)[0]
    piece = [p for p in cache(cluster, "show", longest["key"], "--dir", directory)["pieces"] if p["kind"] == kind][-1]
    path = directory / "checkpoints.mdb"
    data = bytearray(path.read_bytes())
    for row in re.finditer(re.escape(bytes.fromhex(piece["digest"]) + struct.pack("<I", piece["bytes"])), bytes(data)):
        if harm == "missing":
            data[row.start() + 31] ^= 1  # its row is now another piece's
        else:
            struct.pack_into("<I", data, row.end(), struct.unpack_from("<I", data, row.end())[0] - 100)
    path.write_bytes(data)
    prompt = [*PROMPTS[2], *tokens(10, "on")]
    router = cluster.router(nodes=[cluster.node(*EAGER, stores=[cluster.store(directory=directory)])])
    reply, cold = complete(router, prompt), complete(router, prompt, cache_salt="cold")
    assert (reply.tier, reply.miss, cold.cached) == ("store", "corrupt piece", 0) and 300 <= reply.cached < 590
    assert {name: count for name, count in metrics(router).items() if "cache_misses" in name and count} == {
        'cache_misses_total{reason="corrupt"}': 1
    }
    assert reply.tokens == cold.tokens and reply.logprobs == pytest.approx(cold.logprobs, abs=0.02)


def test_rm_needs_a_choice_and_through_a_router_reaches_the_nodes(cluster, directory):
    before = keys(cluster, "--dir", directory)
    one = min(before)
    for arguments, cause in ([], "--all"), (["abc"], "not a key"), ([one, "0" * 12], "nothing was removed"):
        assert cause in cluster.run("cache", "rm", *arguments, "--dir", directory, status=1).stderr
    assert len(cache(cluster, "rm", "--all", "--dry-run", "--dir", directory)) == len(before)
    assert cache(cluster, "rm", one[:12], "--dir", directory)["removed"] == 1
    assert keys(cluster, "--dir", directory) == before - {one}

    stores = [cluster.store(directory=directory)]
    router = cluster.router(nodes=[cluster.node(*EAGER, stores=stores)], stores=stores)
    assert complete(router, PROMPTS[2]).cached > 0
    assert cache(cluster, "rm", "--all", "--url", router.url)["nodes"] == 1
    assert complete(router, PROMPTS[2]).cached == 0


def test_the_ttl_empties_a_store(cluster, directory):
    store = cluster.store("--ttl", "200ms", directory=directory)
    wait_until(lambda: cache(cluster, "stats", "--store", store.url)["stores"][0]["pieces"] == 0, "an empty store")


def test_kill_9_in_the_middle_of_writes_loses_nothing_that_was_acknowledged(cluster, tmp_path):
    store = cluster.store(directory=tmp_path / "killed")
    node = cluster.node(*EAGER, stores=[store])
    router = cluster.router(nodes=[node])
    draw, lengths = random.Random(1), iter(range(20, 2000, 3))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(6):
            count = len(stored(node))
            while len(stored(node)) == count:
                list(pool.map(lambda n: complete(router, tokens(n, n), 1), [next(lengths) for _ in range(4)]))
            time.sleep(draw.random() / 100)
            store.kill()
            store.start()
    node.kill()
    assert set(stored(node)) <= {entry["tokens"] for entry in cache(cluster, "ls", "--store", store.url)}
    cluster.run("cache", "verify", "--store", store.url)


def test_a_frozen_store_costs_time_once_and_is_used_again_when_it_thaws(cluster, directory):
    store = cluster.store(directory=directory)
    node = cluster.node(*EAGER, stores=[store])
    router = cluster.router(nodes=[node])
    store.freeze()
    assert "unreachable" in complete(router, tokens(50, "new")).miss
    node.wait_for_log("cannot use a store")
    store.thaw()
    node.wait_for_log("is reachable")
    assert complete(router, PROMPTS[2]).tier == "store"


def test_a_sealed_store_serves_only_the_holders_of_its_key(cluster, directory, tmp_path):
    right, wrong = tmp_path / "right.key", tmp_path / "wrong.key"
    right.write_text("a" * 32 + "\n")
    wrong.write_text("b" * 32 + "\n")
    sealed = ("--cluster-key", right)
    store = cluster.store(*sealed, directory=directory)
    for option in (), ("--cluster-key", wrong):
        assert (
            "same --cluster-key" in cluster.run("cache", "rm", "--all", "--store", store.url, *option, status=1).stderr
        )
    router = cluster.router(*sealed, nodes=[cluster.node(*EAGER, *sealed, stores=[store])])
    assert complete(router, PROMPTS[2]).tier == "store"
    refused = cluster.run("store", "--listen", "tcp://0.0.0.0:0", "--dir", tmp_path / "open", status=1)
    assert "--cluster-key" in refused.stderr
