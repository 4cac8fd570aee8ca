import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from cluster import ROOT, TINY_MODEL, Router, free_port, wait_until
from hub import REPOSITORY

pytestmark = pytest.mark.tiny


def children(serve):
    """Each child's arguments, by its process id."""
    pid = serve.process.pid
    pids = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return {int(pid): Path(f"/proc/{pid}/cmdline").read_text().split("\0")[1:] or [""] for pid in pids}


def is_alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def say(serve, text, **fields):
    messages = [{"role": "system", "content": "Be brief. " * 40}, {"role": "user", "content": f"Say: {text}"}]
    reply = serve.client.chat.completions.create(model="any", messages=messages, temperature=0, **fields)
    assert reply.choices[0].message.content == text
    return reply


def curl_line(serve):
    line = serve.wait_for_log(r"(?m)^curl .*\n").group()
    return subprocess.run(f"{line.strip()} --fail --noproxy '*'", shell=True, capture_output=True, check=True).stdout


def test_it_runs_the_daemons_and_prints_a_line_that_works(cluster):
    serve = cluster.serve("--nodes", 2, "--port", 0, wait=False)
    assert b'"choices"' in curl_line(serve)
    started = children(serve)
    assert sorted(arguments[0] for arguments in started.values()) == ["node", "node", "router", "store"]
    sockets = Path(re.search(r"ipc://(\S+)/store", " ".join(next(iter(started.values())))).group(1))
    assert sockets.stat().st_mode & 0o077 == 0
    serve.stop()
    assert not any(map(is_alive, started)) and not sockets.exists()


def test_a_conversation_outlives_it(cluster):
    serve = cluster.serve("--fetch", "always")
    say(serve, "hello")
    serve.stop()
    serve.start()
    assert say(serve, "hello").baton["tier"] == "store"


def test_options_reach_their_daemons_from_every_source(cluster, tmp_path):
    config = tmp_path / "baton.json"
    config.write_text('{\r\n"slots": 3, "ctx": 1, "listen": "meant for another command"\r\n}\r\n', encoding="utf-16")
    serve = cluster.serve("--config", config, "--queue", 7, env={"BATON_CTX": "2k", "BATON_STORE": "not for serve"})
    arguments = {arguments[0]: set(arguments) for arguments in children(serve).values()}
    assert {"--slots=3", "--ctx=2k"} <= arguments["node"] - arguments["router"]
    assert "--queue=7" in arguments["router"] - arguments["node"]
    assert serve.client.models.list().data[0].max_model_len == 2048


def test_it_restarts_each_child_that_dies(cluster):
    serve = cluster.serve()
    serve.wait_for_log("Baton is serving")
    for pid in children(serve):
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: pid not in children(serve) and len(children(serve)) == 3, "a new child")
        serve.wait_ready()
        say(serve, "again")
    assert serve.log.count("ended (signal 9") == 3


def test_kill_9_leaves_no_child(cluster):
    serve = cluster.serve()
    started = children(serve)
    serve.kill()
    wait_until(lambda: not any(map(is_alive, started)), "the children to end")


def test_closing_the_terminal_is_an_orderly_stop(cluster):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # these tests may be run under nohup
    serve = cluster.serve()
    signal.signal(signal.SIGHUP, inherited)
    serve.process.send_signal(signal.SIGHUP)
    assert serve.wait_exit() == 0 and "drained" in serve.log


def test_sighup_reloads_the_keys(cluster, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("alice first-key-0123456789\n")
    serve = cluster.serve("--api-keys", keys)
    keys.write_text("alice second-key-0123456789\n")
    serve.process.send_signal(signal.SIGHUP)
    headers = {"Authorization": "Bearer second-key-0123456789"}
    serve.wait_for(lambda: serve.request("GET", "/v1/models", headers=headers).status == 200, "the new key")


def test_a_model_from_the_hub_is_fetched_once(cluster, hub):
    hub.files["tiny-Q8_0.gguf"] = TINY_MODEL.read_bytes()
    say(cluster.serve("-m", f"hf:{REPOSITORY}", "--nodes", 2, env=hub.env), "hello")
    assert len(hub.downloads) == 1


def test_the_first_run_falls_back_to_the_toy(cluster, hub, tmp_path):
    port = free_port()
    arguments = [cluster.binary, f"--port={port}", f"--cache-dir={tmp_path}/cache", "--device=cpu"]
    serve = cluster.start(Router, "first-run", arguments, port, env=hub.env, program=ROOT / "deploy/first-run.sh")
    assert b'"choices"' in curl_line(serve)
    assert "Choosing Qwen" in serve.log and "answered 404" in serve.log and "toy" in serve.log
