import re


def test_version(cluster):
    assert re.match(r"baton \d+\.\d+\.\d+ ", cluster.run("--version").stdout)


def test_an_unknown_command_is_named(cluster):
    assert "unknown command frobnicate" in cluster.run("frobnicate", status=2).stderr
