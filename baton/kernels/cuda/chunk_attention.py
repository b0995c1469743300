"""Attention for spans of several tokens, which may follow KV from earlier steps."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import PagedBatch
from baton.kernels.cuda.early_launch import LAUNCHES_EARLY, follow
from baton.kernels.cuda.softmax_tile import Shape, attend

_USUAL_CHUNKS = 4  # in a graph's batch; if there are more, programs take several tiles each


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


@triton.jit
def _first_tile(starts: tl.tensor, span: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """Numbering tiles like this leaves each span room for all of its own, and needs no table."""
    return tl.load(starts + span) // QUERIES + span


@triton.jit
def _span_of(
    tile: tl.tensor, starts: tl.tensor, span: tl.tensor, end_span: tl.tensor, QUERIES: tl.constexpr
) -> tl.tensor:
    while span + 1 < end_span:
        middle = (span + end_span) // 2
        is_before = _first_tile(starts, middle, QUERIES) <= tile
        span = tl.where(is_before, middle, span)
        end_span = tl.where(is_before, end_span, middle)
    return span


@triton.jit
def _attend_tile(
    out: tl.tensor,  # both at the span's first token
    qkv: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    offset: tl.tensor,  # of the tile, in the span
    size: tl.tensor,
    length: tl.tensor,
    S: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    index, d = offset + tl.arange(0, QUERIES), tl.arange(0, S.padded_dim)[None, :]
    token = index.to(tl.int64)[:, None]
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


@triton.jit(do_not_specialize=["table_width", "first_chunk", "end_chunk", "skipped"])
def _attend_chunks(
    out: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    first_chunk: tl.tensor,
    end_chunk: tl.tensor,
    skipped: tl.tensor,
    S: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    follow()
    first_span = tl.load(counts) + first_chunk
    end_span = tl.minimum(tl.load(counts) + end_chunk, tl.load(counts + 1))
    # The last tiles have the most keys, so they start first.
    tile = _first_tile(starts, end_span, QUERIES) - 1 - tl.program_id(1)
    first_tile = _first_tile(starts, first_span, QUERIES) + skipped // QUERIES
    while tile >= first_tile:
        span = _span_of(tile, starts, first_span, end_span, QUERIES)
        start = tl.load(starts + span)
        size = tl.load(starts + span + 1) - start
        offset = (tile - _first_tile(starts, span, QUERIES)) * QUERIES
        if offset < size:
            _attend_tile(
                out + start.to(tl.int64) * S.heads * S.dim,
                qkv + start.to(tl.int64) * (S.heads + 2 * S.kv_heads) * S.dim,
                cache,
                block_tables + tl.load(rows + span).to(tl.int64) * table_width,
                offset,
                size,
                tl.load(lengths + span),
                S,
                QUERIES,
                KEYS,
            )
        tile -= tl.num_programs(1)


def attend_chunks(
    out: Tensor,
    qkv: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    shape: Shape,
    chunks: range,
    skipped: int,
) -> None:
    """Computes these chunks of the batch, but for `skipped` tokens (whole tiles) of the first."""
    if batch.chunks is None:
        tokens, expected_chunks = len(qkv), _USUAL_CHUNKS
    else:
        tokens, expected_chunks = sum(batch.chunks[i][0] for i in chunks) - skipped, len(chunks)
    if not tokens:
        return
    tiling = _tiling(qkv.device, shape.padded_dim * qkv.element_size())
    _attend_chunks[shape.heads, triton.cdiv(tokens, tiling.queries) + expected_chunks](
        out,
        qkv,
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        batch.rows,
        batch.starts,
        batch.lengths,
        batch.counts,
        chunks.start,
        chunks.stop,
        skipped,
        shape,
        tiling.queries,
        tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=LAUNCHES_EARLY,
    )
