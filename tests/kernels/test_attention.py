from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from baton.kernels.attention.selector import get_backend
from baton.kernels.metadata import AttentionMetadata
from tests.support import fp8_kv


@pytest.fixture(params=["plain", "fp8"])
def check(request, backend):
    if request.param == "fp8" and backend.is_interpreted:
        pytest.skip("the interpreter is slow at it, so it has one test of its own")
    return partial(compare, backend, request.param == "fp8")


def compare(backend, is_fp8, spans, heads=6, kv_heads=2, dim=64, block=16, padding=0):
    """Compares a back end with the reference, and the reference with dense attention.

    `spans` holds (tokens, seq_len). Every slot that no sequence owns is NaN. With `padding`, the
    batch is as a CUDA graph has it: too large, and unknown to the host.
    """
    widths = [-(-length // block) for _, length in spans]
    free = torch.randperm(sum(widths) + 3).tolist()
    cache = torch.full((len(free), kv_heads, 2, block, dim), torch.nan, dtype=backend.dtype)
    tables = torch.zeros(len(spans) + 1, max(widths), dtype=torch.int32)
    rows = list(range(len(spans), 0, -1))
    pieces, dense = [], []
    for row, width, (size, length) in zip(rows, widths, spans, strict=True):
        tables[row, :width] = torch.tensor([free.pop() for _ in range(width)])
        kv = torch.randn(length, kv_heads, 2, dim).to(backend.dtype)
        if is_fp8:
            kv *= 2 ** torch.empty(length, kv_heads, 2, 1).uniform_(-3, 0)  # each its own scale
        at = torch.arange(length)
        cache[tables[row, at // block], :, :, at % block] = kv
        if is_fp8:
            kv = fp8_kv.rounded(kv)
        queries = (2 * torch.randn(size, heads, dim)).to(backend.dtype)
        pieces.append(torch.cat([queries, *kv[-size:].to(backend.dtype).unbind(2)], 1))

        if backend.name == "torch":
            q, k, v = (x.double().transpose(0, 1) for x in (queries, *kv.unbind(2)))
            is_visible = at[None] <= at[-size:, None]
            dense.append(sdpa(q, k, v, is_visible, enable_gqa=True).transpose(0, 1))

    short = [size for size, _ in spans if size <= (1 if padding else 16)]
    padded = spans + [(0, 0)] * padding
    batch = AttentionMetadata(
        positions=None,
        slot_mapping=None,
        block_tables=tables.to(backend.device),
        rows=backend.ints(rows + [0] * padding),
        query_start_loc=backend.ints([0, *accumulate(size for size, _ in padded)]),
        seq_lens=backend.ints([length for _, length in padded]),
        counts=backend.ints([len(short), len(spans)]),
        max_short_spans=len(padded) if padding else len(short),
        short_span_len=16 if max(short, default=1) > 1 else 1,
        chunks=None if padding else tuple(spans[len(short) :]),
    )
    pieces.append(torch.zeros(padding, heads + 2 * kv_heads, dim, dtype=backend.dtype))
    qkv = torch.cat(pieces).to(backend.device)
    cache = (fp8_kv.packed(cache) if is_fp8 else cache).to(backend.device)
    expected = (
        torch.cat(dense) if dense else get_backend("torch").attend(qkv.double(), cache, batch)
    )
    tokens = len(qkv) - padding
    backend.assert_close(backend.attention.attend(qkv, cache, batch)[:tokens], expected[:tokens])


def test_single_tokens_see_their_whole_sequence(check):
    check([(1, 1), (1, 16), (1, 17), (1, 300)])


def test_more_spans_than_programs(backend, check):
    spans = 15 if backend.is_interpreted else 133
    check([(1, 1 + 7 * n % 40) for n in range(spans)], heads=2, kv_heads=2, dim=16)


def test_a_long_sequence_among_short_ones_is_split_where_they_are_not(check):
    lengths = [3, 64, 65, 1, 2500, 128, 7, 700, 129, 30]
    check([(1, length) for length in lengths], heads=6, kv_heads=1, dim=128)


@pytest.mark.gpu
@pytest.mark.parametrize("padding", [0, 40])
@pytest.mark.parametrize("spans", [1, 16, 200])
def test_decodes_of_very_different_lengths(backend, check, spans, padding):
    if backend.device == "cpu":
        pytest.skip("too large for the CPU")
    lengths = torch.empty(spans).log_normal_(5, 1.2).clamp(1, 9000).int().tolist()
    check(
        [(1, 9000)] + [(1, n) for n in lengths[1:]], heads=32, kv_heads=8, dim=128, padding=padding
    )


def test_a_short_span_may_straddle_the_parts_that_its_sequence_is_split_into(check):
    check([(16, 140), (1, 9), (5, 257), (3, 3)], heads=12, kv_heads=2, dim=16)


def test_chunks_follow_earlier_ones_beside_single_tokens(check):
    check([(1, 40), (2, 2), (130, 130), (65, 200), (64, 64), (17, 131)], heads=2, kv_heads=1)


@pytest.mark.parametrize(
    "spans",
    [[(1, 70)], [(70, 75)], [(1, 3), (1, 200), *((size, 2 * size) for size in range(2, 24, 2))]],
    ids=["single", "chunk", "both"],
)
def test_padding_changes_nothing(check, spans):
    check(spans, heads=2, kv_heads=1, dim=16, padding=5)


@pytest.mark.parametrize("padding", [0, 5])
def test_the_keys_of_small_chunks_far_into_their_prompts_are_split(check, padding):
    check([(1, 9), (70, 800), (17, 17), (20, 530)], heads=4, kv_heads=2, dim=16, padding=padding)


@pytest.mark.gpu
@pytest.mark.parametrize("padding", [0, 40])
@pytest.mark.parametrize("size", [17, 300, 1000])
def test_chunks_of_a_real_size(backend, check, size, padding):
    if backend.device == "cpu":
        pytest.skip("too large for the CPU")
    check([(1, 700), (size, 8000), (33, 33)], heads=32, kv_heads=8, dim=128, padding=padding)


@pytest.mark.parametrize(("heads", "dim", "block"), [(7, 24, 5), (1, 128, 1), (20, 8, 32)])
def test_odd_shapes(check, heads, dim, block):
    check([(1, 23), (4, 30), (19, 37)], heads, 1, dim, block)


def test_fp8_in_a_split_sequence_a_short_span_and_a_chunk(backend):
    compare(backend, True, [(1, 150), (5, 130), (20, 90)], heads=2, kv_heads=1, dim=24, block=5)


def test_long_prompts_among_short_ones(backend, check):
    if backend.device == "cpu":
        pytest.skip("too large for the CPU")
    spans = [
        (1, 9000),
        (16, 8192),
        (40, 40),
        (2500, 2500),
        (30, 90),
        (4096, 4096),
        (2100, 2600),
        (2049, 2049),
    ]
    check(spans, heads=8, kv_heads=2, dim=128)
    check(spans[2:6], heads=7, kv_heads=1, dim=64, block=32, padding=3)
    check([(40, 5000), (300, 1700)], heads=4, kv_heads=4, dim=64)  # both are split
