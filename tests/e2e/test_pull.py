import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hub import REPOSITORY

WEIGHTS = random.Random(1).randbytes(400_000)


@pytest.fixture
def pull(cluster, hub):
    """Gives the path that was printed; or the message, if it must fail."""

    def run(*options, file="", fails=False):
        result = cluster.run("pull", *options, f"hf:{REPOSITORY}{file}", env=hub.env, status=int(fails))
        return result.stderr if fails else Path(result.stdout.strip())

    hub.files["model.gguf"] = WEIGHTS
    return run


def test_a_file_lands_in_the_usual_cache_once(hub, pull):
    path = pull()
    assert path == Path(hub.env["HF_HOME"], "hub/models--owner--model/snapshots", hub.commit(), "model.gguf")
    assert path.read_bytes() == WEIGHTS
    assert pull() == path and len(hub.downloads) == 1


def test_only_pull_looks_for_a_newer_version(hub, pull):
    old = pull()
    hub.files["model.gguf"] = b"newer"
    assert pull("--cached") == old
    assert pull().read_bytes() == b"newer" == pull("--cached").read_bytes()


def test_fetching_another_file_later_leaves_the_first_as_it_was(hub, pull):
    pull()
    hub.files["model.gguf"] = b"second"
    second = pull()
    hub.files |= {"model.gguf": b"third", "other.gguf": b"other"}
    pull("--cached", file=":other.gguf")
    assert pull("--cached", file=":model.gguf") == second and second.read_bytes() == b"second"


@pytest.mark.parametrize(
    ("faults", "first_bytes"),
    [(["cut", "cut"], [0, 200_000, 300_000]), (["503"], [0, 0]), (["cut", "whole"], [0, 0])],
)
def test_a_broken_download_goes_on(hub, pull, faults, first_bytes):
    hub.faults = list(faults)
    assert pull().read_bytes() == WEIGHTS
    assert [first for _, first in hub.downloads] == first_bytes


def test_a_later_run_resumes(hub, pull):
    hub.faults = ["cut", "403"]
    assert "403" in pull(fails=True)
    assert pull("--cached").read_bytes() == WEIGHTS
    assert hub.downloads[-1] == ("model.gguf", 200_000)


def test_damage_is_discarded(hub, pull):
    hub.faults = ["flip"]
    assert "model.gguf: its checksum is wrong" in pull(fails=True)
    assert pull("--cached").read_bytes() == WEIGHTS


def test_processes_share_one_download(hub, pull):
    hub.faults = ["cut"]
    with ThreadPoolExecutor() as threads:
        paths = list(threads.map(lambda _: pull(), range(3)))
    assert {path.read_bytes() for path in paths} == {WEIGHTS} and len(hub.downloads) == 2


def test_the_token_comes_from_the_environment_or_the_login(hub, pull):
    hub.token = "secret"
    assert "HF_TOKEN" in pull(fails=True)
    hub.env["HF_TOKEN"] = "secret"
    pull()
    hub.env["HF_TOKEN"] = ""
    Path(hub.env["HF_HOME"], "token").write_bytes(b"secret\r\n")
    pull()


SPLIT = ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]
GGUFS = ["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-BF16.gguf", "my file #1.gguf", *SPLIT]


@pytest.mark.parametrize(
    ("file", "fetched"),
    [
        ("", GGUFS[1:2]),
        (":q8_0", GGUFS[2:3]),
        (":my file #1.gguf", GGUFS[4:5]),
        (":BF16", SPLIT),
        (f":{SPLIT[1]}", SPLIT),
    ],
)
def test_which_files_are_chosen(hub, pull, file, fetched):
    hub.files = {name: name.encode() for name in GGUFS}
    path = pull(file=file)
    assert path.read_text() == fetched[0] and [name for name, _ in hub.downloads] == fetched
    assert pull("--cached", file=file) == path


def test_safetensors_come_as_a_folder(hub, pull):
    hub.files = {"config.json": b"{}", "model.safetensors": WEIGHTS, "README.md": b"x", "onnx/model.json": b"[]"}
    assert sorted(path.name for path in pull().iterdir()) == ["config.json", "model.safetensors"]


def test_what_cannot_be_had_is_explained(cluster, hub, pull):
    assert "no file there matches Q2_K; it has model.gguf" in pull(file=":Q2_K", fails=True)
    hub.files["other.gguf"] = b"x"
    assert "add :FILE to say which model; it has model.gguf, other.gguf" in pull(fails=True)
    hub.files = {"../../escape.gguf": b"x"}
    assert "bad path" in pull(fails=True)
    assert "Repository not found" in cluster.run("pull", "owner/absent", env=hub.env, status=1).stderr
    assert "is named hf:OWNER/REPO" in cluster.run("info", REPOSITORY, env=hub.env, status=1).stderr
    assert "expected hf:OWNER/REPO" in cluster.run("pull", "hf:model", env=hub.env, status=1).stderr
