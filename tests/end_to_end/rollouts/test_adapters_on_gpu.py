"""Adapters that share too few slots, under CUDA graphs and through a hand-off."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.client import Cluster
from tests.support.adapters import merged_reference, write_adapter
from tests.support.rollouts import GREEDY, PROMPT

pytestmark = pytest.mark.gpu


def test_adapters_give_pefts_tokens_across_time_slices_and_a_sleep(
    tiny_model, tiny_reference, tmp_path
):
    folders = {name: write_adapter(tmp_path / name, tiny_model, ord(name)) for name in "abc"}
    references = {name: merged_reference(tiny_model, each) for name, each in folders.items()}
    references["tiny"] = tiny_reference
    flags = {"num_gpu_blocks_override": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 64}
    flags |= {"prefill": 1, "decode": 1, "served_model_name": "tiny", "dtype": "float32"}
    with Cluster.launch(tiny_model, enable_lora=True, max_loras=2, **flags) as cluster:

        def assert_answers(name):
            if name in folders:  # while the others run
                cluster.load_adapter(name, folders[name])
            [sample] = cluster.generate([PROMPT], model=name, max_tokens=300, **GREEDY)
            references[name].assert_greedy(PROMPT, sample.token_ids)

        for _ in range(2):
            with ThreadPoolExecutor(len(references)) as pool:
                list(pool.map(assert_answers, references))
            cluster.sleep()
            cluster.wake()
