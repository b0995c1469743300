"""One cluster for all rollout tests, put back to a known state before each."""

import pytest

from baton.client import Cluster
from tests.support import checkpoints
from tests.support.reference import Reference
from tests.support.rollouts import MAX_LEN
from tests.support.server import Server

FLAGS = (
    f"--max-num-batched-tokens 32 --num-gpu-blocks-override {MAX_LEN // 16} --swap-space 0.01 "
    f'--hf-overrides {{"max_position_embeddings":{MAX_LEN}}}'
)


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    return checkpoints.write_random(tmp_path_factory.mktemp("other"), seed=1, shard_size="100KB")


@pytest.fixture(scope="session")
def other_reference(other_model):
    return Reference(other_model)


@pytest.fixture(scope="package")
def shared_server(tiny_model):
    with Server(tiny_model, FLAGS, OMP_NUM_THREADS="1") as server:
        yield server


@pytest.fixture
def server(shared_server, tiny_model):
    """Awake and serving the tiny model, as version "old"."""
    cluster = Cluster(shared_server.url)
    cluster.abort()
    cluster.update_weights(tiny_model, "old")
    cluster.wake()
    cluster.resume()
    yield shared_server
    shared_server.wait_until_idle()


@pytest.fixture
def cluster(server):
    return Cluster(server.url)
