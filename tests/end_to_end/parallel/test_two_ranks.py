"""Sleep, weight updates and failover, with two ranks in each node."""

import psutil
import pytest

from baton.client import Cluster
from tests.support import checkpoints
from tests.support.engine import DEVICES
from tests.support.reference import Reference
from tests.support.rollouts import MAX_LEN, PROMPT, Stream, assert_serves
from tests.support.server import Server, eventually

pytestmark = pytest.mark.model

# With gloo, so that one GPU is enough.
FLAGS = (
    "--prefill 1 --decode 1 -tp 2 --distributed-backend gloo --max-num-batched-tokens 32 "
    f"--max-num-seqs 4 --num-gpu-blocks-override {MAX_LEN // 16} "
    f'--hf-overrides {{"max_position_embeddings":{MAX_LEN}}}'
)


@pytest.fixture(scope="module", params=DEVICES)
def server(request, tiny_model):
    with Server(tiny_model, f"{FLAGS} --device {request.param}", OMP_NUM_THREADS="1") as server:
        yield server
        server.wait_until_idle()


@pytest.fixture
def cluster(server, tiny_model):
    cluster = Cluster(server.url)
    cluster.update_weights(tiny_model, "old")
    return cluster


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = checkpoints.write_random(tmp_path_factory.mktemp("other"), seed=1)
    return folder, Reference(folder)


def test_the_cluster_sleeps_and_wakes_again_and_again(server, cluster, tiny_reference):
    for _ in range(2):
        stream = Stream(server).begin()
        cluster.sleep()
        assert stream.end().last["finish_reason"] == "abort"
        cluster.wake()
        assert_serves(cluster, tiny_reference, "old")


def test_dropped_weights_come_back_from_a_folder(cluster, other):
    cluster.sleep(level=2)
    cluster.wake(["weights"])
    cluster.update_weights(other[0], "new")
    cluster.wake(["kv_cache"])
    assert_serves(cluster, other[1], "new")


@pytest.mark.parametrize("via", ["shm", "gloo"])
def test_each_rank_takes_its_part_of_a_trainers_tensors(cluster, other, via):
    cluster.update_weights(other[1].model.named_parameters(), "new", via=via, bucket_bytes=50_000)
    assert_serves(cluster, other[1], "new")


def test_a_killed_rank_restarts_its_node_and_the_answer_goes_on(server, cluster, other):
    """The new node has no folder to read: it copies the prefill node's weights, rank by rank."""
    cluster.update_weights(other[1].model.named_parameters(), "new")
    processes = [psutil.Process(pid) for pid in server.nodes()["decode-0"]["pids"]]
    stream = Stream(server).begin()
    processes[-1].kill()
    assert psutil.wait_procs(processes, timeout=60)[1] == []

    def is_back():
        node = server.nodes().get("decode-0")
        return node and node["state"] == "ready" and node["pids"][0] != processes[0].pid

    def is_replayed(chunk):
        return len(server.attempts(chunk)) > 1 and server.attempts(chunk)[-1]["sent_tokens"]

    eventually(is_back, timeout_s=240)
    eventually(lambda: is_replayed(stream.chunks[0]))
    resumed_at = server.attempts(stream.chunks[0])[-1]["sent_tokens"] - len(PROMPT)
    stream.until(lambda _: len(stream.tokens) > resumed_at + 32)
    cluster.abort()
    other[1].assert_greedy(PROMPT, stream.end().tokens)
