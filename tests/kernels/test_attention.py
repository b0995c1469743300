from itertools import accumulate

import pytest
import torch

from baton.kernels.batch import PagedBatch


def check(backend, spans, heads=6, kv_heads=2, dim=64, block=16, padding=0):
    """`spans` holds (size, length). Every slot that no sequence owns is NaN.

    With `padding`, the batch is as a CUDA graph has it: too large, and unknown to the host.
    """
    widths = [-(-length // block) for _, length in spans]
    free = torch.randperm(sum(widths) + 3).tolist()
    cache = torch.full((len(free), kv_heads, 2, block, dim), torch.nan, dtype=backend.dtype)
    tables = torch.zeros(len(spans) + 1, max(widths), dtype=torch.int32)
    rows = list(range(len(spans), 0, -1))
    pieces, expected = [], []
    for row, width, (size, length) in zip(rows, widths, spans, strict=True):
        tables[row, :width] = torch.tensor([free.pop() for _ in range(width)])
        kv = torch.randn(length, kv_heads, 2, dim).to(backend.dtype)
        at = torch.arange(length)
        cache[tables[row, at // block], :, :, at % block] = kv
        queries = (2 * torch.randn(size, heads, dim)).to(backend.dtype)
        pieces.append(torch.cat([queries, *kv[-size:].unbind(2)], 1))

        wide = kv.to(backend.device).double().repeat_interleave(heads // kv_heads, 1)
        keys, values = wide.unbind(2)
        scores = torch.einsum("qhd,khd->hqk", queries.to(keys), keys) / dim**0.5
        hidden = (at[None] > at[-size:, None]).to(backend.device)
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        expected.append(torch.einsum("hqk,khd->qhd", weights, values).cpu())

    short = [size for size, _ in spans if size <= 16]
    padded = spans + [(0, 0)] * padding
    batch = PagedBatch(
        positions=None,
        slots=None,
        block_tables=tables.to(backend.device),
        rows=backend.ints(rows + [0] * padding),
        starts=backend.ints([0, *accumulate(size for size, _ in padded)]),
        lengths=backend.ints([length for _, length in padded]),
        counts=backend.ints([len(short), len(spans)]),
        most_short=len(padded) if padding else len(short),
        short_size=16 if padding or max(short, default=1) > 1 else 1,
        chunks=None if padding else tuple(spans[len(short) :]),
    )
    pieces.append(torch.zeros(padding, heads + 2 * kv_heads, dim, dtype=backend.dtype))
    attention = backend.kernel("attention", "paged_attention")
    out = attention(torch.cat(pieces).to(backend.device), cache.to(backend.device), batch)
    backend.assert_close(out[: len(out) - padding], torch.cat(expected))


def test_single_tokens_see_their_whole_sequence(backend):
    check(backend, [(1, 1), (1, 16), (1, 17), (1, 300)])


def test_many_single_tokens_need_no_split(backend):
    check(backend, [(1, 1 + 7 * n % 40) for n in range(33)], heads=8, kv_heads=8, dim=16)


def test_a_short_span_may_straddle_the_parts_that_its_sequence_is_split_into(backend):
    check(backend, [(16, 140), (1, 9), (5, 257), (3, 3)], heads=12, kv_heads=2, dim=16)


def test_chunks_follow_earlier_ones_beside_single_tokens(backend):
    check(
        backend, [(1, 40), (2, 2), (130, 130), (65, 200), (64, 64), (17, 131)], heads=2, kv_heads=1
    )


@pytest.mark.parametrize(
    "spans",
    [[(1, 70)], [(70, 75)], [(1, 3), (1, 200), *((size, 2 * size) for size in range(12, 24))]],
    ids=["single", "chunk", "both"],
)
def test_padding_changes_nothing(backend, spans):
    check(backend, spans, heads=2, kv_heads=1, dim=16, padding=5)


@pytest.mark.parametrize(("heads", "dim", "block"), [(7, 24, 5), (1, 128, 1), (20, 8, 32)])
def test_odd_shapes(backend, heads, dim, block):
    check(backend, [(1, 23), (4, 30), (19, 37)], heads, 1, dim, block)


def test_long_prompts_among_short_ones(backend):
    if backend.device == "cpu":
        pytest.skip("only a GPU has another kernel for these")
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
    check(backend, spans, heads=8, kv_heads=2, dim=128)
