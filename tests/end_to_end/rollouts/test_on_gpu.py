"""Sleep and weight updates with CUDA graphs and CUDA IPC."""

import pytest
import torch

from baton.client import Cluster, ClusterError
from tests.support.rollouts import assert_serves
from tests.support.server import Server

pytestmark = pytest.mark.gpu


def test_graphs_and_handles_survive_cycles_and_memory_stays_flat(
    tiny_model, tiny_reference, other_reference
):
    references, free_bytes = [tiny_reference, other_reference], []
    flags = {"num_gpu_blocks_override": 16384, "max_num_seqs": 8, "max_num_batched_tokens": 64}
    flags |= {"prefill": 1, "decode": 1}
    with Cluster.launch(tiny_model, dtype="float32", swap_space=0.01, **flags) as cluster:
        for number in range(12):
            cluster.sleep()
            free_bytes.append(torch.cuda.mem_get_info()[0])
            cluster.wake()
            assert_serves(cluster, references[number % 2], str(number))
            following = references[1 - number % 2]
            if number % 3 == 2:
                cluster.sleep(level=2)
                cluster.wake()
            weights = {name: p.cuda() for name, p in following.model.named_parameters()}
            cluster.update_weights(weights, bucket_bytes=100_000)
            assert_serves(cluster, following, str(number + 1))
    assert free_bytes[3] - free_bytes[-1] < 16 << 20


def test_a_trainer_that_ipc_cannot_reach_sends_by_shm_and_says_so(
    tiny_model, other_reference, caplog
):
    weights = {name: p.cuda() for name, p in other_reference.model.named_parameters()}
    with Server(tiny_model, "--mixed 1", CUDA_VISIBLE_DEVICES="") as server:
        cluster = Cluster(server.url)
        with pytest.raises(ClusterError, match="use shm"):
            cluster.update_weights(weights, via="ipc")
        cluster.update_weights(weights, "new")
        assert_serves(cluster, other_reference, "new")
    assert "by shm, not ipc" in caplog.text
