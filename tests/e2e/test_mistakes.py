"""What people get wrong first must be answered with its cause."""

import socket

import pytest
from cluster import HOST, TINY_MODEL, free_port

pytestmark = pytest.mark.tiny
WEIGHTS = TINY_MODEL.read_bytes()


def failure_of(daemon):
    assert daemon.wait_exit() in (1, 2), daemon.log
    return daemon.log


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        pytest.param(WEIGHTS[: len(WEIGHTS) // 2], "cut", id="cut in the weights"),
        pytest.param(WEIGHTS[:1000], "cut", id="cut in the header"),
        pytest.param(WEIGHTS.replace(b"qwen35moe", b"llama4moe"), "llama4moe", id="another architecture"),
        pytest.param(b"<!DOCTYPE html>" + b" " * 100, "web page", id="a web page"),
        pytest.param(b"Some notes." + b" " * 100, "not a GGUF", id="not a model"),
        pytest.param(None, "No such file", id="absent"),
    ],
)
def test_a_bad_model_file(cluster, tmp_path, contents, cause):
    path = tmp_path / "model.gguf"
    if contents:
        path.write_bytes(contents)
    log = failure_of(cluster.serve("-m", path, wait=False))
    assert str(path) in log and cause in log.replace(str(tmp_path), "") and "node-0 could not start" in log


def test_too_little_memory(cluster):
    log = failure_of(cluster.serve("--vram", "1M", wait=False))
    assert "--vram" in log and "node-0 could not start" in log


def test_a_bad_value_for_a_daemon(cluster):
    assert '--capacity "much": expected a size' in failure_of(cluster.serve("--capacity", "much", wait=False))


@pytest.mark.parametrize("command", ["serve", "store", "node"])
def test_a_port_in_use(cluster, command):
    with socket.create_server((HOST, 0)) as owner:
        port = owner.getsockname()[1]
        log = failure_of(getattr(cluster, command)(port=port, wait=False))
    assert str(port) in log and "in use" in log


def test_a_cache_folder_in_use(cluster):
    cluster.store(directory=cluster.directory / "cache")
    log = failure_of(cluster.serve(wait=False))
    assert "in use" in log and "the store could not start" in log


def test_bad_requests_and_an_unreachable_store(cluster):
    store = f"tcp://{HOST}:{free_port()}"
    node = cluster.node("--ctx", 512, "--cache-min", 1, stores=[store])
    router = cluster.router(nodes=[node])

    def chat(content):
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0}
        return router.request("POST", "/v1/chat/completions", body)

    malformed = router.request("POST", "/v1/chat/completions", b'{"messages": [')
    assert malformed.status == 400 and "JSON" in malformed.json()["error"]["message"]
    overlong = chat("word " * 2000)
    assert overlong.status == 400 and "512" in overlong.json()["error"]["message"]
    assert chat("Say: still here").json()["choices"][0]["message"]["content"] == "still here"
    node.wait_for_log(f"warn .*{store}")
