"""Bad requests, limits, and clients that misbehave."""

import http.client
import json
import socket
import ssl

import pytest
from cluster import HOST, PATIENCE_S, free_port, wait_until
from conversation import user
from wire import CHAT, ENDLESS, Stream, cached, chat, chat_body, content, function, metrics, status

pytestmark = pytest.mark.tiny
CONTEXT = 1024


@pytest.fixture(scope="module")
def node(module_cluster):
    return module_cluster.node("--ctx", CONTEXT, "--slots", 1)


@pytest.fixture(scope="module")
def router(module_cluster, node):
    return module_cluster.router(nodes=[node])


def refusal(response, status=400):
    assert response.status == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b'{"messages": [', "ends too early"),
        (b'{"messages": [],}', "at byte 16"),
        (b"[]", "not an object"),
        (b"{}\0{}", "more follows"),
        (b'{"temperature": NaN}', "not finite"),
        (b'{"model": "\xff"}', "utf-8"),
        (b'{"a":' + b"[" * 200 + b"]" * 200 + b"}", "nesting"),
        (b'{"a":[' + b"{}," * 300_000 + b"{}]}", "objects and arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_json_is_refused_with_its_cause(router, body, cause):
    assert cause in refusal(router.request("POST", CHAT, body))["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [None]}, "messages[0]"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
        ({"messages": [user(7)]}, "messages[0].content"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"stop": [1]}, "stop[0]"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [function("f")] * 1025}, "tools"),
        ({"tools": [function("f")], "tool_choice": function("g")}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "chat_template_kwargs.enable_thinking"),
    ],
)
def test_a_bad_field_is_named(router, fields, param):
    error = refusal(router.request("POST", CHAT, chat_body("Say: hi") | fields))
    assert error["param"] == param and param in error["message"]


@pytest.mark.parametrize("prompt", ["", [], [1 << 20], [-1], [[]], 5])
def test_a_bad_prompt_is_named(router, prompt):
    assert refusal(router.request("POST", "/v1/completions", {"prompt": prompt}))["param"].startswith("prompt")


def test_what_clients_really_send_is_taken(router):
    body = chat_body("Say: hi", stop=None, tools=[], top_k=-1, max_tokens=10.0, seed=-1, user="me", unknown={})
    saved_on_windows = b"\xef\xbb\xbf" + json.dumps(body, indent=1).replace("\n", "\r\n").encode() + b"\r\n"
    assert content(router.request("POST", CHAT + "?api-version=1", saved_on_windows).json()) == "hi"
    assert chat(router, [user("half a pair \ud83d and a \0"), user("Say: hi")])["usage"]["completion_tokens"]


def test_paths_methods_and_size(router):
    assert "/v1/chat" in refusal(router.request("POST", "/chat", {}), 404)["message"]
    assert "POST" in refusal(router.request("GET", CHAT), 405)["message"]
    assert router.request("HEAD", "/health").status == 200
    assert "32 MiB" in refusal(router.request("POST", CHAT, b" " * (33 << 20)), 413)["message"]
    assert router.request("POST", CHAT, headers={"Content-Length": str(1 << 30)}).status == 413


def test_the_context_bounds_prompt_and_reply(router):
    error = refusal(router.request("POST", "/v1/completions", {"prompt": [5] * CONTEXT, "stream": True}))
    assert error["code"] == "context_length_exceeded" and f"context length is {CONTEXT} tokens" in error["message"]
    reply = router.request("POST", "/v1/completions", ENDLESS | {"prompt": [5] * (CONTEXT - 3)}).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (CONTEXT, "length")


def test_truncation_drops_old_turns_and_still_hits(cluster, router, node):
    truncating = cluster.router("--truncate", nodes=[node])
    messages = [{"role": "system", "content": "The code for Alice is 48213."}]
    for turn in range(70):
        messages += [user(f"Say: turn {turn}"), {"role": "assistant", "content": f"turn {turn}"}]
    messages.append(user("What is the code for Alice?"))
    assert refusal(router.request("POST", CHAT, chat_body(messages)))["code"] == "context_length_exceeded"
    first = chat(truncating, messages)
    assert "48213" in content(first) and CONTEXT / 2 < first["usage"]["prompt_tokens"] < CONTEXT
    second = chat(truncating, [*messages, first["choices"][0]["message"], user("Say: hi")])
    assert cached(second) == first["usage"]["prompt_tokens"] - 4


def test_a_client_that_leaves_frees_its_slot(cluster):
    router = cluster.router(nodes=[cluster.node("--slots", 1)])
    stream = Stream(router, "/v1/completions", ENDLESS)
    next(iter(stream))
    with socket.create_connection((HOST, router.port)) as unstreamed:
        body = json.dumps(ENDLESS).encode()
        request = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        unstreamed.sendall(request * 2)  # the second is pipelined
        stream.close()
        wait_until(lambda: "status=499" in router.log and status(router)["tenants"][0]["running"], "its turn")
    assert content(chat(router, "Say: free")) == "free"
    assert metrics(router)['requests_total{status="499"}'] == 2


def test_a_long_queue_keeps_streams_alive_and_a_full_one_refuses(cluster):
    router = cluster.router("--keep-alive", "20ms", "--queue", 1, nodes=[cluster.node("--slots", 1)])
    running = Stream(router, "/v1/completions", ENDLESS)
    next(iter(running))
    waiting = Stream(router, CHAT, chat_body("Say: at last"))
    assert [waiting.response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    response = router.request("POST", CHAT, chat_body("Say: hi"))
    assert refusal(response, 429)["code"] == "rate_limit_exceeded" and response.headers["Retry-After"]
    running.close()
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in waiting) == "at last"


def test_one_connection_serves_many_requests(router):
    connection = http.client.HTTPConnection(HOST, router.port, timeout=PATIENCE_S)
    ports = set()
    for body in chat_body("Say: a", stream=True), {}, chat_body("x" * 200_000), chat_body("Say: b"):
        connection.request("POST", CHAT, json.dumps(body))
        reply = connection.getresponse().read()
        ports.add(connection.sock.getsockname())
    connection.close()
    assert len(ports) == 1 and content(json.loads(reply)) == "b"


def test_web_pages_may_call_the_model_but_not_manage_the_fleet(cluster, router, node):
    page = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = router.request("OPTIONS", CHAT, headers=page)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (204, "*")
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    assert router.request("POST", CHAT, {}, page).headers["Access-Control-Allow-Origin"] == "*"
    refusal(router.request("POST", "/admin/drain", {"node": node.url}, page), 403)

    narrow = cluster.router("--allow-origin", "https://other.example", nodes=[node])
    refusal(narrow.request("POST", CHAT, chat_body("Say: hi"), page), 403)
    assert narrow.request("GET", "/v1/models", headers={"Origin": "https://other.example"}).status == 200


def test_https(cluster, node, tls_files):
    certificate, key = tls_files
    router = cluster.router("--tls-cert", certificate, "--tls-key", key, nodes=[node], wait=False)
    router.wait_for_log("serves")
    assert router.listens()  # a client that says nothing does no harm
    connection = http.client.HTTPSConnection(HOST, router.port, context=ssl.create_default_context(cafile=certificate))
    for _ in range(2):
        connection.request("POST", CHAT, json.dumps(chat_body("Say: hi", stream=True)))
        assert connection.getresponse().read().endswith(b"data: [DONE]\n\n")
    connection.close()
    arguments = ["router", "--node", node.url, "--port", 0, "--tls-cert", key, "--tls-key", key]
    assert "key.pem" in cluster.run(*arguments, status=1).stderr


def test_a_router_that_cannot_start_says_why(cluster, router, node):
    assert "already in use" in cluster.run("router", "--node", node.url, "--port", router.port, status=1).stderr
    assert "tcp://" in cluster.run("router", "--node", "localhost:1", "--port", 0, status=1).stderr
    public = cluster.run("router", "--node", node.url, "--port", free_port(), "--host", "0.0.0.0", status=1)
    assert "--api-keys" in public.stderr
