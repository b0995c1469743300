"""How the layers of published models are divided into groups, and laid out in a pool."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.core.cache_groups import MAX_GROUPS
from baton.core.kv import CacheSpec, KVLayout, StateSpec
from baton.core.shard import Shard


def pattern(layers, period, window, full=None):
    """Returns layers of which each `period`th has no window."""
    full = full or CacheSpec(window.kv_heads, window.head_dim)
    return [window if (index + 1) % period else full for index in range(layers)]


def bfloat16(layers):
    return KVLayout.of(layers, 16, "bfloat16", 2)


GEMMA_3_12B = pattern(48, 6, CacheSpec(8, 256, 1024))
GPT_OSS_20B = pattern(24, 2, CacheSpec(8, 64, 128))
MISTRAL_7B = [CacheSpec(8, 128, 4096)] * 32
# The layers, and the most that a sequence of 32k tokens may hold, over what they need.
MODELS = {
    "gemma-3-1b": (pattern(26, 6, CacheSpec(1, 256, 512)), 1.02),
    "gemma-3-4b": (pattern(34, 6, CacheSpec(4, 256, 1024)), 1.02),
    "gemma-3-12b": (GEMMA_3_12B, 1.01),
    "gemma-3-27b": (pattern(62, 6, CacheSpec(16, 128, 1024)), 1.03),
    "larger-full-layers": (pattern(15, 5, CacheSpec(1, 256, 512), CacheSpec(1, 512)), 1.02),
    "smaller-full-layers": (pattern(60, 6, CacheSpec(16, 256, 1024), CacheSpec(4, 512)), 1.02),
    "sizes-that-do-not-divide": (pattern(30, 6, CacheSpec(8, 256, 1024), CacheSpec(2, 512)), 1.1),
    "gpt-oss-20b": (GPT_OSS_20B, 1.01),
    "gpt-oss-with-eagle": ([*GPT_OSS_20B, CacheSpec(8, 64, is_replicated=True)], 1.01),
    "gemma-with-a-draft": (GEMMA_3_12B + pattern(26, 6, CacheSpec(1, 256, 512)), 1.1),
    "mistral-7b": (MISTRAL_7B, 1.01),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_long_sequence_holds_little_more_than_its_layers_need(model):
    layers, limit = MODELS[model]
    layout, tokens = bfloat16(layers), 32_768
    needed = sum(4 * each.kv_heads * each.head_dim * (each.window or tokens) for each in layers)
    assert needed <= layout.peak_blocks(tokens, 1) * layout.block_bytes() <= limit * needed
    assert len(layout.groups) <= MAX_GROUPS


@pytest.mark.parametrize(
    ("state", "num_states", "attention", "num_attention", "limit"),
    [
        (StateSpec(32, 1060, 64, 1284), 24, CacheSpec(4, 256), 8, 1.03),
        (StateSpec(32, 1060, 64, 1284), 24, CacheSpec(4, 256), 9, 1.16),
        (StateSpec(32, 1060, 64, 1540), 20, CacheSpec(1, 576, is_latent=True), 7, 1.1),
        (StateSpec(64, 542, 64, 900), 23, CacheSpec(2, 128), 6, 1.1),
    ],
    ids=["qwen3.5-9b", "with-a-prediction-layer", "kimi-linear", "nemotron-3-nano"],
)
def test_a_state_takes_little_more_than_its_size_and_leaves_attention_its_blocks(
    state, num_states, attention, num_attention, limit
):
    layout = bfloat16([state] * num_states + [attention] * num_attention)
    needed = num_states * state.heads * state.rows * state.row_bytes
    assert needed <= layout.state_blocks * layout.block_bytes() <= limit * needed
    assert layout.block_bytes() == bfloat16([attention] * num_attention).block_bytes()


def test_layers_of_one_kind_are_one_group_with_no_padding():
    layers = [CacheSpec(1, 576, is_latent=True)] * 3 + [CacheSpec(4, 64, is_replicated=True)] * 2
    layout = bfloat16(layers)
    assert len(layout.groups) == 1
    assert layout.block_bytes(Shard(1, 2)) == 16 * 2 * (3 * 576 + 2 * 2 * 4 * 64)


def test_a_pool_with_room_for_a_window_and_a_chunk_takes_any_length():
    layout = bfloat16(MISTRAL_7B)
    assert layout.max_tokens(256 + 128, chunk_tokens=2048, limit=100_000) == 384 * 16
    assert layout.max_tokens(256 + 129, chunk_tokens=2048, limit=100_000) == 100_000


SPECS = st.builds(
    CacheSpec, st.integers(1, 6), st.sampled_from([8, 24, 64]), st.sampled_from([None, 5, 40])
)


@given(st.lists(SPECS, min_size=1, max_size=7), st.integers(1, 4), st.booleans())
def test_bytes_are_shared_only_by_different_groups_in_the_same_block(layers, ranks, is_fp8):
    layout = bfloat16(layers).in_fp8() if is_fp8 else bfloat16(layers)
    spec = layout.pool_spec(2, Shard(ranks - 1, ranks))
    pieces = [
        (block, region.group, first := start + block * stride, first + region.block_bytes)
        for region, start, stride in zip(
            spec.regions, spec.region_starts, spec.region_strides, strict=True
        )
        for block in range(spec.num_blocks)
    ]
    assert max(end for *_, end in pieces) <= spec.size_bytes
    for ours, theirs in combinations(pieces, 2):
        if ours[2] < theirs[3] and theirs[2] < ours[3]:
            assert ours[0] == theirs[0]
            assert ours[1] != theirs[1]
    for layer, group in zip(layers, layout.layer_groups, strict=True):
        assert layout.groups[group] == layer.manager(16)
