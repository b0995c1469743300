"""Attention for spans of several tokens, which may follow KV from earlier steps."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import PagedBatch
from baton.kernels.cuda.softmax_tile import Shape, attend


class _Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


@cache
def _tiling(device: torch.device, head_bytes: int) -> _Tiling:
    if head_bytes > 256:
        return _Tiling(32, 32, 4, 1)
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9:
        return _Tiling(128, 64, 4, 3)
    return _Tiling(64, 64, 4, 2)  # fits the 100 KB of shared memory that every card has


@triton.jit(do_not_specialize=["first_span", "end_span", "skipped"])
def _attend_chunks(
    out: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    first_span: tl.tensor,
    end_span: tl.tensor,
    skipped: tl.tensor,
    S: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # Span i owns the tiles from `starts[i] // QUERIES + i` on, which leaves room for all of its
    # own and needs no table. The last tiles have the most keys, so they start first.
    head = tl.program_id(0)
    tile = tl.load(starts + end_span) // QUERIES + end_span - 1 - tl.program_id(1)
    span = first_span
    while span + 1 < end_span:
        middle = (span + end_span) // 2
        is_before = tl.load(starts + middle) // QUERIES + middle <= tile
        span = tl.where(is_before, middle, span)
        end_span = tl.where(is_before, end_span, middle)
    start = tl.load(starts + span)
    size = tl.load(starts + span + 1) - start
    offset = (tile - start // QUERIES - span) * QUERIES
    if (offset < tl.where(span == first_span, skipped, 0)) | (offset >= size):
        return

    length = tl.load(lengths + span)
    table = block_tables + tl.load(rows + span).to(tl.int64) * S.table_width
    index, d = offset + tl.arange(0, QUERIES), tl.arange(0, S.padded_dim)[None, :]
    token = (start + index).to(tl.int64)[:, None]
    inside = (index < size)[:, None] & (d < S.dim)
    query = tl.load(qkv + (token * (S.heads + 2 * S.kv_heads) + head) * S.dim + d, inside, 0.0)
    position = length - size + index
    kv_head = head // (S.heads // S.kv_heads)

    summed = tl.zeros(query.shape, tl.float32)
    best = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    edge = (length - size + offset) // KEYS * KEYS  # every query sees all keys before this
    end = tl.minimum(length - size + offset + QUERIES, length)
    summed, best, total = attend(
        query, position, summed, best, total, cache, table, kv_head, 0, edge, S, KEYS, False
    )
    summed, best, total = attend(
        query, position, summed, best, total, cache, table, kv_head, edge, end, S, KEYS, True
    )
    tl.store(out + (token * S.heads + head) * S.dim + d, summed / total[:, None], inside)


def attend_chunks(
    out: Tensor,
    qkv: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    shape: Shape,
    chunks: range,
    skipped: int,
) -> None:
    """Computes these of `batch.chunks`, but for `skipped` tokens, in whole tiles, of the first."""
    tokens = sum(batch.chunks[chunk][0] for chunk in chunks)
    if tokens == skipped:
        return
    tiling = _tiling(qkv.device, shape.padded_dim * cache.element_size())
    _attend_chunks[shape.heads, triton.cdiv(tokens, tiling.queries) + len(chunks)](
        out,
        qkv,
        cache,
        batch.block_tables,
        batch.rows,
        batch.starts,
        batch.lengths,
        batch.singles + chunks.start,
        batch.singles + chunks.stop,
        skipped,
        shape,
        tiling.queries,
        tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
