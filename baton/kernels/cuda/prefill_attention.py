"""Attention for spans of several tokens, which may follow KV from earlier steps.

A program takes a tile of the queries that share a KV head. A few tokens far into a prompt give too
few tiles to fill the GPU. Then each tile's keys are split among several programs, and a second
kernel merges their parts.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.online_softmax import Shape, attend
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.metadata import AttentionMetadata

_USUAL_CHUNKS = 4  # in a graph's batch; with more, programs take several tiles each
_MOST_WAVES = 4  # of programs, each of which has to walk through all the chunks
_LEAST_KEYS = tl.constexpr(256)  # of a part
_MERGED_QUERIES = tl.constexpr(16)  # in a program


class _Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    programs: int  # that the GPU runs at once


@cache
def _tiling(device: torch.device, dim: int, dtype: torch.dtype) -> _Tiling:
    if dim * dtype.itemsize > 256:
        return _Tiling(32, 32, 4, 1, 128)
    if device.type == "cpu":  # Triton's interpreter, which is slow for each program
        return _Tiling(64, 64, 4, 2, 16)
    if dtype.itemsize == 2 and torch.cuda.get_device_capability(device)[0] == 9:
        return _Tiling(256, 64, 8, 5, 132)
    return _Tiling(64, 64, 4, 2, 128)  # fits the 100 KB of shared memory that every card has


class _Chunks(NamedTuple):
    """Those of one launch."""

    starts: tl.tensor
    lengths: tl.tensor
    first_span: tl.tensor
    end_span: tl.tensor
    skipped: tl.tensor  # tokens of the first


class _Chunk(NamedTuple):
    start: tl.tensor
    size: tl.tensor
    length: tl.tensor
    tiles: tl.tensor  # for each KV head
    cost: tl.tensor  # of a tile


@triton.jit
def _chunk(chunks: _Chunks, span: tl.tensor, S: tl.constexpr, T: tl.constexpr) -> _Chunk:
    start = tl.load(chunks.starts + span) + tl.where(span == chunks.first_span, chunks.skipped, 0)
    size, length = tl.load(chunks.starts + span + 1) - start, tl.load(chunks.lengths + span)
    tiles = tl.cdiv(size * (S.heads // S.kv_heads), T.queries)
    return _Chunk(start, size, length, tiles, length // _LEAST_KEYS + 1)


@triton.jit
def _survey(
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    first_chunk: tl.tensor,
    end_chunk: tl.tensor,
    skipped: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> tuple[_Chunks, tl.tensor]:
    """A launch's chunks, and the cost of all their tiles."""
    end_span = tl.minimum(tl.load(counts) + end_chunk, tl.load(counts + 1))
    chunks, cost = _Chunks(starts, lengths, tl.load(counts) + first_chunk, end_span, skipped), 0
    # One by one. After a reduction ptxas cannot tell that all threads agree, and spills registers.
    for span in range(chunks.first_span, end_span):
        chunk = _chunk(chunks, span, S, T)
        cost += chunk.tiles * chunk.cost
    return chunks, tl.maximum(cost, 1)


@triton.jit
def _splits(chunk: _Chunk, cost: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """Each tile gets its share of the slots, rounded down. So those that are split fit in them."""
    return tl.maximum(tl.minimum(SLOTS * chunk.cost // cost, chunk.cost - 1), 1)


@triton.jit
def _queries_at(
    index: tl.tensor, chunk: _Chunk, S: tl.constexpr, TOKEN_HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where these of a chunk's queries for this KV head begin, and whether it has them."""
    GROUP: tl.constexpr = S.heads // S.kv_heads
    token, head = chunk.start + index // GROUP, tl.program_id(0) * GROUP + index % GROUP
    return (token.to(tl.int64) * TOKEN_HEADS + head) * S.dim, index < chunk.size * GROUP


@triton.jit
def _attend_part(
    out: tl.tensor,
    parts: tl.tensor,  # these two at the part's slot
    log_totals: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    chunk: _Chunk,
    part: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = S.heads // S.kv_heads
    QUERIES: tl.constexpr = T.queries
    KEYS: tl.constexpr = T.keys
    kv_head, row, d = tl.program_id(0), tl.arange(0, QUERIES), tl.arange(0, S.padded_dim)[None, :]
    first = (chunk.tiles - 1 - part // splits) * QUERIES  # the last have the most keys, so go first
    at, is_real = _queries_at(first + row, chunk, S, S.heads + 2 * S.kv_heads)
    inside = is_real[:, None] & (d < S.dim)
    query, earlier = tl.load(qkv + at[:, None] + d, inside, 0.0), chunk.length - chunk.size
    position = earlier + (first + row) // GROUP

    seen = tl.minimum(earlier + (first + QUERIES - 1) // GROUP + 1, chunk.length)
    share = tl.cdiv(seen, splits * KEYS) * KEYS
    begin = part % splits * share
    end = tl.minimum(begin + share, seen)
    edge = (earlier + first // GROUP) // KEYS * KEYS  # every query sees all keys before it
    edge = tl.maximum(tl.minimum(edge, end), begin)
    summed = tl.zeros(query.shape, tl.float32)
    best = tl.full([QUERIES], -1e20, tl.float32)  # far above a hidden key: a part may have no other
    total = tl.zeros([QUERIES], tl.float32)
    summed, best, total = attend(
        query, position, summed, best, total, cache, table, kv_head, begin, edge, S, KEYS, False
    )
    summed, best, total = attend(
        query, position, summed, best, total, cache, table, kv_head, edge, end, S, KEYS, True
    )

    total, in_slot = tl.maximum(total, 1e-30), kv_head * QUERIES + row
    at, _ = _queries_at(first + row, chunk, S, S.heads)
    target = tl.where(splits > 1, parts, out) + tl.where(splits > 1, in_slot * S.dim, at)
    # From 3.8 on, Triton forgets that a chosen pointer is aligned, and would store by the element.
    tl.store(tl.multiple_of(target[:, None] + d, [1, 16]), summed / total[:, None], inside)
    if splits > 1:
        tl.store(log_totals + in_slot, best + tl.log2(total))


@triton.jit(do_not_specialize=["table_width", "first_chunk", "end_chunk", "skipped"])
def _attend_chunks(
    out: tl.tensor,
    parts: tl.tensor,  # [SLOTS, kv_heads, queries, dim]; an only part goes straight out
    log_totals: tl.tensor,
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
    T: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    chunks, cost = _survey(starts, lengths, counts, first_chunk, end_chunk, skipped, S, T)
    part, slot = tl.program_id(1), 0
    pdl_wait()
    for span in range(chunks.first_span, chunks.end_span):
        chunk = _chunk(chunks, span, S, T)
        splits = _splits(chunk, cost, SLOTS)
        while part < chunk.tiles * splits:
            at = (slot + part) * S.kv_heads * T.queries
            own, totals = parts + at * S.dim, log_totals + at
            table = block_tables + tl.load(rows + span).to(tl.int64) * table_width
            _attend_part(out, own, totals, qkv, cache, table, chunk, part, splits, S, T)
            part += tl.num_programs(1)
        part -= chunk.tiles * splits
        slot += tl.where(splits > 1, chunk.tiles * splits, 0)


@triton.jit(do_not_specialize=["first_chunk", "end_chunk", "skipped"])
def _merge_chunks(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    first_chunk: tl.tensor,
    end_chunk: tl.tensor,
    skipped: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    chunks, cost = _survey(starts, lengths, counts, first_chunk, end_chunk, skipped, S, T)
    row = tl.program_id(1) * _MERGED_QUERIES + tl.arange(0, _MERGED_QUERIES)[:, None]
    d, tile, slot = tl.arange(0, S.padded_dim)[None, :], tl.program_id(2), 0
    pdl_wait()
    for span in range(chunks.first_span, chunks.end_span):
        chunk = _chunk(chunks, span, S, T)
        splits = _splits(chunk, cost, SLOTS)
        split_tiles = tl.where(splits > 1, chunk.tiles, 0)
        if (tile >= 0) & (tile < split_tiles):
            at, is_real = _queries_at((chunk.tiles - 1 - tile) * T.queries + row, chunk, S, S.heads)
            inside = is_real & (d < S.dim)
            merged = tl.zeros(inside.shape, tl.float32)
            best, total = tl.full(row.shape, -1e30, tl.float32), tl.zeros(row.shape, tl.float32)
            for split in tl.range(splits, loop_unroll_factor=4):
                own = ((slot + tile * splits + split) * S.kv_heads + tl.program_id(0)) * T.queries
                log_total = tl.load(log_totals + own + row)
                values = tl.load(parts + (own + row) * S.dim + d, inside, 0.0)
                new_best = tl.maximum(best, log_total)
                weight, decay = tl.exp2(log_total - new_best), tl.exp2(best - new_best)
                merged = merged * decay + weight * values
                best, total = new_best, total * decay + weight
            tl.store(out + at + d, merged / total, inside)
        tile, slot = tile - split_tiles, slot + split_tiles * splits


def attend_chunks(
    out: Tensor,
    qkv: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    shape: Shape,
    chunks: range,
    skipped: int,
    **tuned: int,
) -> None:
    """Computes these chunks of the batch, but for `skipped` tokens of the first.

    `tuned` replaces fields of the tiling. The kernels divide the work by what is on the device, so
    their grids are upper bounds.
    """
    if batch.chunks is None:
        tokens, expected_chunks, may_split = len(qkv), _USUAL_CHUNKS, True
    else:
        tokens, expected_chunks = sum(batch.chunks[i][0] for i in chunks) - skipped, len(chunks)
        may_split = any(batch.chunks[i][1] >= 2 * _LEAST_KEYS.value for i in chunks)
    if not tokens:
        return
    tiling = _tiling(qkv.device, shape.padded_dim, qkv.dtype)._replace(**tuned)
    slots = max(tiling.programs // shape.kv_heads, 2)
    tiles = tokens * shape.heads // (shape.kv_heads * tiling.queries) + expected_chunks
    parts = out.new_empty(slots, shape.kv_heads, tiling.queries, shape.dim)
    log_totals = out.new_empty(parts.shape[:-1], dtype=torch.float32)
    work = batch.query_start_loc, batch.seq_lens, batch.counts, chunks.start, chunks.stop, skipped
    _attend_chunks[shape.kv_heads, min(tiles + slots * may_split, _MOST_WAVES * slots)](
        out,
        parts,
        log_totals,
        qkv,
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        batch.rows,
        *work,
        shape,
        tiling,
        slots,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=USE_PDL,
    )
    if may_split:
        grid = shape.kv_heads, tiling.queries // _MERGED_QUERIES.value, slots // 2
        _merge_chunks[grid](out, parts, log_totals, *work, shape, tiling, slots, launch_pdl=USE_PDL)
