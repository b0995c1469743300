import socket

import pytest

from tests.support.checkpoints import REAL_MODEL
from tests.support.equipped import KEY
from tests.support.scripted_cluster import NAME, ScriptedCluster
from tests.support.server import Server

OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads any .env file that it finds
}


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    with ScriptedCluster(tmp_path_factory.mktemp("scripted")) as server:
        yield server


@pytest.fixture(scope="session")
def real():
    with Server(REAL_MODEL, f"--served-model-name {NAME} --api-key {KEY}") as server:
        yield server


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Turns the libraries' telemetry off, and fails a test that looks up another host."""
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    resolve, others = socket.getaddrinfo, []

    def resolve_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(f"{host} is not loopback")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    yield
    assert others == []
