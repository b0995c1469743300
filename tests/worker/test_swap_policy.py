"""When swapping a sequence beats computing it again."""

import pytest
import torch

from baton.checkpoint.config import ModelConfig
from baton.core.node import Limits
from baton.core.settings import Device, DType, EngineSettings
from baton.models.loader import build_on_meta
from baton.worker.memory_profile import kv_layout_of
from baton.worker.offload.policy import swap_policy
from tests.support.checkpoints import LLAMA_8B, write_shape

QWEN3_06B_SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "head_dim": 128,
}


def min_swap_tokens(folder, sizes, device, caches):
    config = ModelConfig.read(write_shape(folder, vocab_size=300, **sizes))
    model = build_on_meta(config, 1, torch.device("cpu"))
    settings = EngineSettings(device=device, dtype=DType.BFLOAT16, enable_prefix_caching=caches)
    layout, limits = kv_layout_of(model.kv_spec, settings), Limits(100, 1, 100, 300)
    return swap_policy(model, layout, limits, settings).min_tokens


@pytest.mark.parametrize(("sizes", "device"), [({}, Device.CUDA), (QWEN3_06B_SIZES, Device.CPU)])
def test_a_swap_always_pays_for_a_large_model_or_on_a_cpu(tmp_path, sizes, device):
    assert min_swap_tokens(tmp_path, sizes, device, caches=False) == 0


@pytest.mark.parametrize(("caches", "copies"), [(True, 1), (False, 2)])
def test_a_small_model_on_a_gpu_swaps_once_attention_makes_computing_dearer(
    tmp_path, caches, copies
):
    kv_size = LLAMA_8B["num_key_value_heads"] * 128
    weights = 28 * 1024 * (2 * 16 * 128 + 2 * kv_size + 3 * 3072)

    def is_dearer_to_compute(tokens):
        flops = 2 * weights * tokens + 28 * 16 * 4 * 128 * tokens**2 / 2
        return flops >= 10_000 * copies * tokens * 28 * 2 * kv_size * 2

    shortest = min_swap_tokens(tmp_path, QWEN3_06B_SIZES, Device.CUDA, caches)
    assert is_dearer_to_compute(shortest)
    assert not is_dearer_to_compute(shortest - 1)
