import pytest
import torch

from baton.client import Cluster
from tests.support.rollouts import assert_serves

pytestmark = pytest.mark.gpu


def test_graphs_and_handles_survive_cycles_and_memory_stays_flat(
    tiny_model, tiny_reference, other_reference
):
    references, free_bytes = [tiny_reference, other_reference], []
    flags = {"num_gpu_blocks_override": 16384, "max_num_seqs": 8, "max_num_batched_tokens": 64}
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
