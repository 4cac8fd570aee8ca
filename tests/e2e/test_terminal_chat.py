import json
import os
import pty
import re
import select
import signal
import subprocess
import termios

import pytest
from cluster import HOST, PATIENCE_S, environment, free_port, wait_until

pytestmark = pytest.mark.tiny


def test_lines_in_and_replies_out(cluster, router):
    script = '\ufeff"""\nSay: one\n"""\nSay: héllo\r\n\n"""\nThink: quietly\nSay: two\n"""\n'
    result = cluster.run("chat", "--url", f"{router.url}/v1/", "--temperature", 0, stdin=script)
    assert result.stdout == "one\nhéllo\ntwo\n" and "quietly" in result.stderr
    assert re.search(r"tok/s.* cached [1-9]\d* in vram", result.stderr)


def test_a_conversation_is_taken_up_after_a_restart(cluster, tmp_path):
    (history := tmp_path / "history.json").touch()
    options = ["-m", cluster.model, "--device", cluster.device, "--cache-dir", tmp_path / "cache", "--history", history]
    cluster.run("chat", *options, "--temperature", 0, stdin="The code for Oslo is 48213.\n")
    result = cluster.run("chat", *options, "--temperature", 0, stdin="What is the code for Oslo?\n")
    assert result.stdout == "The code for Oslo is 48213.\n"
    assert len(json.loads(history.read_text())["messages"]) == 4 and history.stat().st_mode & 0o077 == 0


def test_failures_name_their_cause_and_harm_no_file(cluster, tmp_path):
    url = f"http://{HOST}:{free_port()}"
    assert url in cluster.run("chat", "--url", url, stdin="Hello\n", status=1).stderr
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    assert "is not a conversation" in cluster.run("chat", "--url", url, "--history", notes, status=1).stderr
    assert notes.read_text() == "mine"
    assert "cannot write" in cluster.run("chat", "--url", url, "--history", notes / "absent/h", status=1).stderr


def read_until(terminal, text):
    seen = b""
    while text not in seen:
        assert select.select([terminal], [], [], PATIENCE_S)[0], seen
        seen += os.read(terminal, 4096)
    return seen


def type_keys(terminal, keys):
    """The prompt shows a moment before the line editor takes over, and until then the terminal eats Ctrl-D."""
    wait_until(lambda: not termios.tcgetattr(terminal)[3] & termios.ICANON, "the line editor")
    os.write(terminal, keys)


def test_editing_and_ctrl_c_at_a_terminal(cluster):
    node = cluster.node()
    router = cluster.router("--node-timeout", "10m", nodes=[node])
    terminal, side = pty.openpty()
    command = [cluster.binary, "chat", "--url", router.url, "--temperature=0"]
    with subprocess.Popen(command, stdin=side, stdout=side, stderr=side, env=environment({"TERM": "xterm"})) as chat:
        try:
            read_until(terminal, b"> ")
            node.freeze()  # so that the reply is still under way, however fast the machine
            type_keys(terminal, b"Say: lost\n")
            router.wait_for(lambda: re.search(r"requests_running\S* 1", router.request("GET", "/metrics").text), "work")
            chat.send_signal(signal.SIGINT)
            assert b"[stopped]" in read_until(terminal, b"> ")
            node.thaw()
            type_keys(terminal, b"ay: edited\x01S\n")  # Ctrl-A goes to the start of the line
            shown = read_until(terminal, b"\r\n\x1b[0m> ")
            assert b"\r\nedited\r\n" in shown and b"\x1b[2m" in shown
            type_keys(terminal, b"\x04")
            assert chat.wait(PATIENCE_S) == 0
        finally:
            chat.kill()
            os.close(terminal)
            os.close(side)
