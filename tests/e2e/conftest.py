"""Fixtures. On a GPU machine: python3 -m pytest --device=cuda:0 [--model=MODEL] [--baton=BINARY]"""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from cluster import HOST, ROOT, TINY_MODEL, Cluster, Router, tool_path
from hub import Hub
from text_driver import Ask, text_driver


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--baton", default=str(ROOT / "build/baton"), help="the binary under test")
    parser.addoption("--device", default="cpu", help="where nodes run: cpu or cuda:N")
    parser.addoption("--model", default=str(TINY_MODEL), help="what nodes load")
    parser.addoption("--templates", help="a folder of chat templates (*.jinja) to compare the chat format with")
    parser.addoption("--chaos-turns", type=int, default=250, help="how long the chaos test runs")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("tiny") and Path(item.config.getoption("model")).resolve() != TINY_MODEL:
        pytest.skip("needs the tiny model")


def _cluster(config: pytest.Config, directory: Path) -> Iterator[Cluster]:
    binary = Path(config.getoption("baton")).resolve()
    cluster = Cluster(binary, config.getoption("model"), config.getoption("device"), directory)
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(pytestconfig: pytest.Config, tmp_path: Path) -> Iterator[Cluster]:
    """Its daemons last for one test."""
    yield from _cluster(pytestconfig, tmp_path)


@pytest.fixture(scope="module")
def module_cluster(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    """Its daemons last for a file of tests."""
    yield from _cluster(pytestconfig, tmp_path_factory.mktemp("cluster"))


@pytest.fixture(scope="module")
def router(module_cluster: Cluster) -> Router:
    """A router with one node and one store, shared by a file of tests that harm none of them."""
    stores = [module_cluster.store(wait=False)]
    return module_cluster.router(nodes=[module_cluster.node(stores=stores)], stores=stores)


@pytest.fixture
def hub(tmp_path: Path) -> Iterator[Hub]:
    """Commands reach it when they are given `hub.env`."""
    hub = Hub(tmp_path / "huggingface")
    yield hub
    hub.close()


@pytest.fixture
def tls_files(tmp_path: Path) -> tuple[Path, Path]:
    """A self-signed certificate for HOST, and its key."""
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = f"openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}".split()
    subprocess.run([*make, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


@pytest.fixture(scope="session")
def expected() -> Any:
    """What transformers computes for the tiny model."""
    return json.loads(TINY_MODEL.with_name("expected.json").read_text())


@pytest.fixture(scope="session")
def tiny() -> Any:
    """The tiny model, as gguf-py reads it."""
    return pytest.importorskip("gguf").GGUFReader(TINY_MODEL)


@pytest.fixture
def story(tmp_path: Path, expected: Any) -> Path:
    """A file of about 300 tokens of simple English."""
    path = tmp_path / "story.txt"
    path.write_text(next(case["text"] for case in expected["cases"] if case["name"] == "story-300"))
    return path


@pytest.fixture(scope="session")
def driver(pytestconfig: pytest.Config) -> Path:
    return tool_path(Path(pytestconfig.getoption("baton")).resolve(), "text_driver")


@pytest.fixture(scope="module")
def ask(driver: Path) -> Iterator[Ask]:
    """Sends a request to engine/text, with the tiny model's vocabulary and template."""
    with text_driver(driver, TINY_MODEL) as ask:
        yield ask
