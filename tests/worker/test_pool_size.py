"""The default size of a pool on a CPU, for models of real shapes."""

import json

import pytest
import torch

from baton.checkpoint.config import ModelConfig
from baton.core.node import Limits, blocks_to_reserve
from baton.core.settings import DType, EngineSettings
from baton.core.units import GIB
from baton.models.loader import build_on_meta
from baton.worker.memory_profile import kv_layout_of, size_pool
from tests.support.checkpoints import LLAMA_8B, QWEN3_5_9B
from tests.support.engine import request

pytestmark = pytest.mark.model

SETTINGS = EngineSettings(dtype=DType.BFLOAT16)
BUDGET = 2048


def default_pool(folder, shape, max_num_seqs=256, spare_bytes=64 * GIB):
    (folder / "config.json").write_text(json.dumps(shape))
    model = build_on_meta(ModelConfig.read(folder), 8, torch.device("cpu"))
    model.group.min = lambda value, device: value  # a meta tensor has no value to read
    layout, limits = kv_layout_of(model.kv_spec, SETTINGS), Limits(4096, max_num_seqs, BUDGET, 100)
    budget_bytes = sum(each.nbytes for each in model.parameters()) + spare_bytes
    return layout, *size_pool(model, None, layout, limits, SETTINGS, budget_bytes)


def test_attention_layers_get_one_gib(tmp_path):
    layout, blocks, _ = default_pool(tmp_path, LLAMA_8B)
    assert blocks * layout.block_bytes() == GIB


@pytest.mark.parametrize(("max_num_seqs", "admitted"), [(256, 16), (2, 2)])
def test_recurrent_states_take_nothing_from_that_gib(tmp_path, max_num_seqs, admitted):
    layout, blocks, _ = default_pool(tmp_path, QWEN3_5_9B, max_num_seqs)
    tokens = GIB // (8 * 4 * 256 * 2 * 2) // admitted  # 8 layers of 4 heads, with K and V
    wanted = request([0] * (tokens - 1), 1)
    assert blocks == admitted * blocks_to_reserve(wanted, layout, BUDGET, remote_prefill=False)


def test_recurrent_states_leave_memory_for_the_steps(tmp_path):
    layout, blocks, _ = default_pool(tmp_path, QWEN3_5_9B, spare_bytes=2 * GIB)
    assert blocks * layout.block_bytes() == 1.5 * GIB


def test_a_state_above_one_gib_leaves_requests_their_length(tmp_path):
    layout, _, limits = default_pool(tmp_path, QWEN3_5_9B | {"linear_num_value_heads": 1024})
    assert layout.state_blocks * layout.block_bytes() > GIB
    assert limits.max_model_len == 4096
