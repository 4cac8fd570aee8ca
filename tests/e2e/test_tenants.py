"""API keys, and what keeps tenants apart."""

import signal

import pytest
from cluster import wait_until
from wire import CHAT, ENDLESS, Stream, cached, chat, chat_body, metrics, status

pytestmark = pytest.mark.tiny
ANN, BOB, ADMIN = ({"Authorization": f"Bearer {name}-secret"} for name in ("ann", "bob", "admin"))
KEYS = 'ann ann-secret\n\n# a comment\nb"o\\b\tbob-secret  # another\nadmin admin-secret\n'


@pytest.fixture
def keys(tmp_path):
    path = tmp_path / "keys.txt"
    path.write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def node(module_cluster):
    return module_cluster.node("--slots", 2)


def test_a_key_is_needed_and_usage_is_counted(cluster, node, keys):
    keys.write_bytes(KEYS.replace("\n", "\r\n").encode("utf-16"))
    router = cluster.router("--api-keys", keys, nodes=[node])
    for headers in {}, {"Authorization": "Bearer wrong-secret"}, {"Authorization": "Bearer "}:
        response = router.request("POST", CHAT, chat_body("Say: hi"), headers)
        assert (response.status, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert router.request("POST", "/v1/messages", {}).json()["error"]["type"] == "authentication_error"
    assert router.request("GET", "/v1/models", headers={"x-api-key": "ann-secret"}).status == 200
    for method, path in ("GET", "/metrics"), ("GET", "/admin/status"), ("POST", "/admin/drain"):
        assert [router.request(method, path, {}, headers).status for headers in ({}, ANN)] == [401, 403]

    usage = chat(router, "Say: private words", BOB)["usage"]
    counted = metrics(router, ADMIN)
    assert counted[r'prompt_tokens_total{tenant="b\"o\\b"}'] == usage["prompt_tokens"]
    assert counted[r'completion_tokens_total{tenant="b\"o\\b"}'] == usage["completion_tokens"]
    assert counted['prompt_tokens_total{tenant="ann"}'] == 0
    assert "secret" not in router.log and "private" not in router.log


def test_tenants_share_no_cache_on_any_node(cluster, keys):
    stores = [cluster.store()]
    nodes = [cluster.node("--cache-min", 1, "--fetch", "always", stores=stores) for _ in range(2)]
    here, there = (cluster.router("--api-keys", keys, nodes=[node]) for node in nodes)
    prompt = "Some words that both tenants send. " * 8 + "\nSay: hi"
    assert [cached(chat(here, prompt, who)) > 0 for who in (ANN, ANN, BOB)] == [False, True, False]
    nodes[0].stop()
    other = chat(there, prompt, ADMIN)
    assert (cached(other), other["baton"]["miss"]) == (0, None)
    assert chat(there, prompt, ANN)["baton"]["tier"] == "store"


def test_keys_reload_on_sighup(cluster, node, keys):
    router = cluster.router("--api-keys", keys, nodes=[node])
    keys.write_text("ann\n")
    router.process.send_signal(signal.SIGHUP)
    router.wait_for_log("old API keys stay.*line 1")
    assert router.request("GET", "/v1/models", headers=ANN).status == 200
    keys.write_text("ann bob-secret\n")
    router.process.send_signal(signal.SIGHUP)
    router.wait_for_log("reloaded")
    assert [router.request("GET", "/v1/models", headers=who).status for who in (ANN, BOB)] == [401, 200]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "no keys"), ("a b-secret c\n", "line 1"), ("a k-secret\nb k-secret\n", "two tenants"), ('a "k"', "quotes")],
)
def test_a_bad_key_file_is_refused_without_showing_keys(cluster, node, keys, text, cause):
    keys.write_text(text)
    message = cluster.run("router", "--node", node.url, "--port", 0, "--api-keys", keys, status=1).stderr
    assert cause in message and "-secret" not in message


def test_a_busy_tenant_does_not_hold_up_another(cluster, node, keys):
    router = cluster.router("--api-keys", keys, nodes=[node])
    flood = [Stream(router, "/v1/completions", ENDLESS, ANN) for _ in range(6)]
    late = Stream(router, CHAT, chat_body("Say: hi"), BOB)
    wait_until(lambda: [tenant["waiting"] for tenant in status(router, ADMIN)["tenants"]] == [4, 1, 0], "the queue")
    flood[0].close()
    assert list(late)[-1]["choices"][0]["finish_reason"] == "stop"
    for stream in flood:
        stream.close()
