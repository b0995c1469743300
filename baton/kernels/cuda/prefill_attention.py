"""Attention for the chunks of prompts, which may follow KV from earlier steps.

A program takes a tile of the queries that share a KV head. A small chunk far into a prompt gives
too few tiles to fill the GPU. Then each tile's keys are split among several programs, which write
their parts to scratch slots. A second kernel merges the parts by their log-sum-exp (`lse`).
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.online_softmax import AttentionShape, attend_to_keys, start_softmax
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.metadata import AttentionMetadata

_TYPICAL_CHUNKS = 4  # in a graph's batch; with more, programs take several tiles each
_MAX_WAVES = 4  # of programs, each of which has to walk through all the chunks
_MIN_SPLIT_KEYS = tl.constexpr(256)  # of a part
_MERGED_QUERIES = tl.constexpr(16)  # in a program


class _TileConfig(NamedTuple):
    """The tile sizes and launch options for one kind of GPU."""

    queries: int
    keys: int
    warps: int
    stages: int
    programs: int  # that the GPU runs at once


@cache
def _tile_config(device: torch.device, dim: int, dtype: torch.dtype) -> _TileConfig:
    if dim * dtype.itemsize > 256:
        return _TileConfig(32, 32, 4, 1, 128)
    if device.type == "cpu":  # Triton's interpreter, which is slow for each program
        return _TileConfig(64, 64, 4, 2, 16)
    if dtype.itemsize == 2 and torch.cuda.get_device_capability(device)[0] == 9:
        return _TileConfig(256, 64, 8, 5, 132)
    return _TileConfig(64, 64, 4, 2, 128)  # fits the 100 KB of shared memory that every card has


class _ChunkRange(NamedTuple):
    """The chunks that one launch computes."""

    starts: tl.tensor
    lengths: tl.tensor
    first_span: tl.tensor
    end_span: tl.tensor
    skipped: tl.tensor  # tokens at the start of the first chunk, which cuDNN has computed


class _Chunk(NamedTuple):
    """One chunk: its first token, its tokens, its sequence's length, and its work."""

    start: tl.tensor
    size: tl.tensor
    length: tl.tensor
    tiles: tl.tensor  # for each KV head
    cost: tl.tensor  # of a tile


@triton.jit
def _chunk(chunks: _ChunkRange, span: tl.tensor, S: tl.constexpr, T: tl.constexpr) -> _Chunk:
    start = tl.load(chunks.starts + span) + tl.where(span == chunks.first_span, chunks.skipped, 0)
    size, length = tl.load(chunks.starts + span + 1) - start, tl.load(chunks.lengths + span)
    tiles = tl.cdiv(size * (S.heads // S.kv_heads), T.queries)
    return _Chunk(start, size, length, tiles, length // _MIN_SPLIT_KEYS + 1)


@triton.jit
def _chunks_and_cost(
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    first_chunk: tl.tensor,
    end_chunk: tl.tensor,
    skipped: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> tuple[_ChunkRange, tl.tensor]:
    """Returns a launch's chunks, and the cost of all their tiles."""
    end_span = tl.minimum(tl.load(counts) + end_chunk, tl.load(counts + 1))
    chunks, cost = _ChunkRange(starts, lengths, tl.load(counts) + first_chunk, end_span, skipped), 0
    # A scalar loop: after a reduction ptxas cannot tell that threads agree, and spills registers.
    for span in range(chunks.first_span, end_span):
        chunk = _chunk(chunks, span, S, T)
        cost += chunk.tiles * chunk.cost
    return chunks, tl.maximum(cost, 1)


@triton.jit
def _num_splits(chunk: _Chunk, cost: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """Returns a tile's share of the slots, rounded down so that all split tiles fit in them."""
    return tl.maximum(tl.minimum(SLOTS * chunk.cost // cost, chunk.cost - 1), 1)


@triton.jit
def _query_offsets(
    index: tl.tensor, chunk: _Chunk, S: tl.constexpr, TOKEN_HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of a chunk's queries `index` for this KV head, and which exist."""
    GROUP: tl.constexpr = S.heads // S.kv_heads
    token, head = chunk.start + index // GROUP, tl.program_id(0) * GROUP + index % GROUP
    return (token.to(tl.int64) * TOKEN_HEADS + head) * S.dim, index < chunk.size * GROUP


@triton.jit
def _attend_part(
    out: tl.tensor,
    partial_out: tl.tensor,  # this and `lse` point at the part's slot
    lse: tl.tensor,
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
    # The last queries have the most keys, so their tiles start first.
    first = (chunk.tiles - 1 - part // splits) * QUERIES
    at, is_real = _query_offsets(first + row, chunk, S, S.heads + 2 * S.kv_heads)
    mask = is_real[:, None] & (d < S.dim)
    query, context_len = tl.load(qkv + at[:, None] + d, mask, 0.0), chunk.length - chunk.size
    position = context_len + (first + row) // GROUP

    visible_keys = tl.minimum(context_len + (first + QUERIES - 1) // GROUP + 1, chunk.length)
    keys_per_split = tl.cdiv(visible_keys, splits * KEYS) * KEYS
    begin = part % splits * keys_per_split
    end = tl.minimum(begin + keys_per_split, visible_keys)
    unmasked_end = (context_len + first // GROUP) // KEYS * KEYS
    unmasked_end = tl.maximum(tl.minimum(unmasked_end, end), begin)
    acc, row_max, row_sum = start_softmax(QUERIES, S)
    acc, row_max, row_sum = attend_to_keys(
        query,
        position,
        acc,
        row_max,
        row_sum,
        cache,
        table,
        kv_head,
        begin,
        unmasked_end,
        S,
        KEYS,
        False,
    )
    acc, row_max, row_sum = attend_to_keys(
        query,
        position,
        acc,
        row_max,
        row_sum,
        cache,
        table,
        kv_head,
        unmasked_end,
        end,
        S,
        KEYS,
        True,
    )

    row_sum, in_slot = tl.maximum(row_sum, 1e-30), kv_head * QUERIES + row
    at, _ = _query_offsets(first + row, chunk, S, S.heads)
    target = tl.where(splits > 1, partial_out, out) + tl.where(splits > 1, in_slot * S.dim, at)
    # From 3.8 on, Triton forgets that a chosen pointer is aligned, and would store by the element.
    tl.store(tl.multiple_of(target[:, None] + d, [1, 16]), acc / row_sum[:, None], mask)
    if splits > 1:
        tl.store(lse + in_slot, row_max + tl.log2(row_sum))


@triton.jit(do_not_specialize=["table_width", "first_chunk", "end_chunk", "skipped"])
def _prefill_attention(
    out: tl.tensor,
    partial_out: tl.tensor,  # [SLOTS, kv_heads, queries, dim]; unused with one split
    lse: tl.tensor,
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
    chunks, cost = _chunks_and_cost(starts, lengths, counts, first_chunk, end_chunk, skipped, S, T)
    part, slot = tl.program_id(1), 0
    pdl_wait()
    for span in range(chunks.first_span, chunks.end_span):
        chunk = _chunk(chunks, span, S, T)
        splits = _num_splits(chunk, cost, SLOTS)
        while part < chunk.tiles * splits:
            at = (slot + part) * S.kv_heads * T.queries
            partial, slot_lse = partial_out + at * S.dim, lse + at
            table = block_tables + tl.load(rows + span).to(tl.int64) * table_width
            _attend_part(out, partial, slot_lse, qkv, cache, table, chunk, part, splits, S, T)
            part += tl.num_programs(1)
        part -= chunk.tiles * splits
        slot += tl.where(splits > 1, chunk.tiles * splits, 0)


@triton.jit(do_not_specialize=["first_chunk", "end_chunk", "skipped"])
def _merge_prefill_splits(
    out: tl.tensor,
    partial_out: tl.tensor,
    lse: tl.tensor,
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
    chunks, cost = _chunks_and_cost(starts, lengths, counts, first_chunk, end_chunk, skipped, S, T)
    row = tl.program_id(1) * _MERGED_QUERIES + tl.arange(0, _MERGED_QUERIES)[:, None]
    d, tile, slot = tl.arange(0, S.padded_dim)[None, :], tl.program_id(2), 0
    pdl_wait()
    for span in range(chunks.first_span, chunks.end_span):
        chunk = _chunk(chunks, span, S, T)
        splits = _num_splits(chunk, cost, SLOTS)
        split_tiles = tl.where(splits > 1, chunk.tiles, 0)
        if (tile >= 0) & (tile < split_tiles):
            at, is_real = _query_offsets(
                (chunk.tiles - 1 - tile) * T.queries + row, chunk, S, S.heads
            )
            mask = is_real & (d < S.dim)
            merged = tl.zeros(mask.shape, tl.float32)
            row_max, row_sum = (
                tl.full(row.shape, -1e30, tl.float32),
                tl.zeros(row.shape, tl.float32),
            )
            for split in tl.range(splits, loop_unroll_factor=4):
                partial = (
                    (slot + tile * splits + split) * S.kv_heads + tl.program_id(0)
                ) * T.queries
                part_lse = tl.load(lse + partial + row)
                values = tl.load(partial_out + (partial + row) * S.dim + d, mask, 0.0)
                new_max = tl.maximum(row_max, part_lse)
                weight, rescale = tl.exp2(part_lse - new_max), tl.exp2(row_max - new_max)
                merged = merged * rescale + weight * values
                row_max, row_sum = new_max, row_sum * rescale + weight
            tl.store(out + at + d, merged / row_sum, mask)
        tile, slot = tile - split_tiles, slot + split_tiles * splits


def prefill_attention(
    out: Tensor,
    qkv: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    shape: AttentionShape,
    chunks: range,
    skipped: int,
    **overrides: int,
) -> None:
    """Fills `out` for these chunks of the batch, except for `skipped` tokens of the first.

    `overrides` replaces fields of the tile config. The kernels read the chunks' sizes on the
    device, so their grids are upper bounds.
    """
    if batch.chunks is None:
        tokens, expected_chunks, may_split = len(qkv), _TYPICAL_CHUNKS, True
    else:
        tokens, expected_chunks = sum(batch.chunks[i][0] for i in chunks) - skipped, len(chunks)
        may_split = any(batch.chunks[i][1] >= 2 * _MIN_SPLIT_KEYS.value for i in chunks)
    if not tokens:
        return
    config = _tile_config(qkv.device, shape.padded_dim, qkv.dtype)._replace(**overrides)
    slots = max(config.programs // shape.kv_heads, 2)
    tiles = tokens * shape.heads // (shape.kv_heads * config.queries) + expected_chunks
    partial_out = out.new_empty(slots, shape.kv_heads, config.queries, shape.dim)
    lse = out.new_empty(partial_out.shape[:-1], dtype=torch.float32)
    work = batch.query_start_loc, batch.seq_lens, batch.counts, chunks.start, chunks.stop, skipped
    _prefill_attention[shape.kv_heads, min(tiles + slots * may_split, _MAX_WAVES * slots)](
        out,
        partial_out,
        lse,
        qkv,
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        batch.rows,
        *work,
        shape,
        config,
        slots,
        num_warps=config.warps,
        num_stages=config.stages,
        launch_pdl=USE_PDL,
    )
    if may_split:
        grid = shape.kv_heads, config.queries // _MERGED_QUERIES.value, slots // 2
        _merge_prefill_splits[grid](
            out, partial_out, lse, *work, shape, config, slots, launch_pdl=USE_PDL
        )
