"""Attention for short spans, of one token or a few, which is bound by reading their KV.

The key tiles of all spans form one list, and each program takes an equal range of it, as in
Stream-K. So the GPU is full with any batch, and never waits for the longest sequence. A program
reads one KV head, for the query heads that share it. Where a span's keys are split among programs,
a second kernel merges the parts by their log-sum-exp (`lse`).

A span with a shared prefix starts from the results of `prefix_attention`, and reads only the rest.
With a window, a span's tiles start at the first key that its first token sees. A window of
only one tile is never split, and needs no second kernel.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.online_softmax import (
    AttentionShape,
    attend_to_keys,
    load_sinks,
    start_softmax,
)
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.cuda.prefix_attention import merge_prefix_results, prefix_attention
from baton.kernels.metadata import AttentionMetadata

_TILE_BYTES = 16 << 10
_MAX_QUERIES = 64  # in a program
_MAX_SPLITS = 128  # of a span; merging more would take longer than it saves
_MERGED_HEADS = 4  # in a program, one for each warp, unless they have more than 128 elements
_MERGED_PARTS = tl.constexpr(10)  # that are loaded at once
_MERGE_REGISTERS = 96  # without a limit to fill, ptxas takes 32 and loads one part at a time
_MERGE_PROGRAMS = 4  # that share the tokens of a span


class _LaunchConfig(NamedTuple):
    """The launch options, and the number of programs that a Hopper GPU then runs at once."""

    programs: int
    warps: int
    stages: int
    max_registers: int | None = None


def _launch_config(queries: int, shape: AttentionShape) -> _LaunchConfig:
    if shape.largest_dim > 256:  # the queries alone take half of a thread's registers
        return _LaunchConfig(256, 4, 5 if shape.is_fp8 else 3)
    if shape.is_fp8:  # a tile has half the bytes, so more have to be in flight
        return _LaunchConfig(512, 2, 5)
    if queries > 16 and queries * shape.largest_dim > 16 * 128:
        return _LaunchConfig(256, 4, 3)
    return _LaunchConfig(384, 4, 3, max_registers=168)


class _Tiling(NamedTuple):
    """The sizes that both kernels are compiled for."""

    spans: int  # a power of two, and no fewer than any batch has
    tokens: int  # of a span
    q_heads: int  # the query heads of one KV head that a program takes
    keys: int
    programs: int  # that share the list of tiles
    splits_spans: bool  # if not, each span counts as one tile
    merged_heads: int  # in a program of the second kernel


@triton.jit
def _count_tiles(
    span: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    prefix_spans: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Returns the key tiles of one span or of several. Only short spans have any.

    Each has an empty tile at its end, which stands for the time that it takes to start a span.
    """
    is_short = span < tl.load(counts)
    keys = tl.load(lengths + span, is_short, 0)
    if prefix_spans is not None:
        keys -= tl.load(prefix_spans + 3 * span, is_short, 0)
    if S.window:
        size = tl.load(starts + span + 1, is_short, 0) - tl.load(starts + span, is_short, 0)
        keys = tl.minimum(keys, S.window + size - 1)
    return (tl.cdiv(keys, T.keys) if T.splits_spans else 0) + is_short.to(tl.int32)


@triton.jit
def _slot(program: tl.tensor, begins_span: tl.tensor) -> tl.tensor:
    """Returns where a partial result goes. Only a program's first and last span can have one."""
    return 2 * program + tl.where(begins_span, 1, 0)


@triton.jit(do_not_specialize=["table_width"])
def _decode_attention(
    out: tl.tensor,
    partial_out: tl.tensor,  # [slots, tokens, heads, value_dim]
    lse: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    sinks: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    prefix_out: tl.tensor,  # these three are `PrefixResults`, or None
    prefix_lse: tl.tensor,
    prefix_spans: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    QUERIES: tl.constexpr = T.tokens * T.q_heads
    KEYS: tl.constexpr = T.keys
    GROUP: tl.constexpr = S.heads // S.kv_heads
    all_tiles = _count_tiles(tl.arange(0, T.spans), starts, lengths, counts, prefix_spans, S, T)
    total = tl.sum(all_tiles)
    share = tl.cdiv(total, T.programs)
    is_earlier = tl.cumsum(all_tiles) <= tl.program_id(1) * share
    span = tl.sum(is_earlier.to(tl.int32))
    tiles_left = tl.minimum(share, total - tl.program_id(1) * share)
    first_tile = tl.program_id(1) * share - tl.sum(tl.where(is_earlier, all_tiles, 0))  # in `span`

    index, d = tl.arange(0, QUERIES), tl.arange(0, S.padded_dim)[None, :]
    kv_head, token = tl.program_id(0) % S.kv_heads, index // T.q_heads
    head_in_group = tl.program_id(0) // S.kv_heads * T.q_heads + index % T.q_heads
    head = kv_head * GROUP + head_in_group
    value_d = tl.arange(0, S.padded_value_dim)[None, :]
    if sinks is not None:
        sink = load_sinks(sinks, head, S)
    while tiles_left > 0:
        length, start = tl.load(lengths + span), tl.load(starts + span)
        size = tl.load(starts + span + 1) - start
        table = block_tables + tl.load(rows + span).to(tl.int64) * table_width
        tiles = _count_tiles(span, starts, lengths, counts, prefix_spans, S, T)
        begin = first_tile * KEYS
        if prefix_spans is not None:
            begin += tl.load(prefix_spans + 3 * span)
            first_slot = tl.load(prefix_spans + 3 * span + 1)
            slots = tl.load(prefix_spans + 3 * span + 2, first_tile == 0, 0)
        if S.window:
            begin += tl.maximum(length - size + 1 - S.window, 0)
        end = tl.minimum(begin + tiles_left * KEYS, length) if T.splits_spans else length
        pdl_wait()

        is_real = (token < size) & (head_in_group < GROUP)
        at = (start + token) * query_stride + head * S.dim
        query = tl.load(queries + at[:, None] + d, is_real[:, None] & (d < S.dim), 0.0)
        position = length - size + token
        if prefix_spans is None:
            acc, row_max, row_sum = start_softmax(QUERIES, S)
        else:
            acc, row_max, row_sum = merge_prefix_results(
                prefix_out, prefix_lse, first_slot + token * slots, slots, head, is_real, S
            )
        acc, row_max, row_sum = attend_to_keys(
            query, position, acc, row_max, row_sum, cache, table, kv_head, begin, end, S, KEYS, True
        )

        row_sum = tl.maximum(row_sum, 1e-30)  # a part with no key that the token sees
        mask = is_real[:, None] & (value_d < S.value_dim)
        if (first_tile == 0) & (tiles <= tiles_left):
            if sinks is not None:
                row_sum += tl.exp2(sink - row_max)
            at = (start + token) * S.heads + head
            tl.store(out + at[:, None] * S.value_dim + value_d, acc / row_sum[:, None], mask)
        else:
            at = (_slot(tl.program_id(1), first_tile == 0) * T.tokens + token) * S.heads + head
            tl.store(
                partial_out + at[:, None] * S.value_dim + value_d, acc / row_sum[:, None], mask
            )
            tl.store(lse + at, row_max + tl.log2(row_sum), is_real)
        span, first_tile, tiles_left = span + 1, 0, tiles_left - (tiles - first_tile)
    pdl_wait()  # with no work too, since the next kernel waits only for this one


@triton.jit
def _merge_decode_splits(
    out: tl.tensor,
    partial_out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    prefix_spans: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    span, all_spans = tl.program_id(1), tl.arange(0, T.spans)
    if span >= tl.load(counts):
        pdl_wait()
        return
    all_tiles = _count_tiles(all_spans, starts, lengths, counts, prefix_spans, S, T)
    share = tl.cdiv(tl.sum(all_tiles), T.programs)
    first_tile = tl.sum(tl.where(all_spans < span, all_tiles, 0))
    last_tile = first_tile + _count_tiles(span, starts, lengths, counts, prefix_spans, S, T) - 1
    first_program, last_program = first_tile // share, last_tile // share
    start, end = tl.load(starts + span), tl.load(starts + span + 1)
    HEADS: tl.constexpr = T.merged_heads
    head = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    if sinks is not None:
        sink = load_sinks(sinks, head, S)
    pdl_wait()
    if first_program == last_program:
        return

    d = tl.arange(0, S.padded_value_dim)[None, :]
    mask = (head < S.heads) & (d < S.value_dim)
    for token in range(tl.program_id(2), end - start, tl.num_programs(2)):
        merged = tl.zeros(mask.shape, tl.float32)
        row_max, row_sum = tl.full(head.shape, -1e30, tl.float32), tl.zeros(head.shape, tl.float32)
        for first in range(first_program, last_program + 1, _MERGED_PARTS):
            for offset in tl.static_range(_MERGED_PARTS):  # so that all their loads are in flight
                program = tl.full(head.shape, first + offset, tl.int32)
                at = (_slot(program, program == first_program) * T.tokens + token) * S.heads + head
                is_real = (program <= last_program) & (head < S.heads)
                part_lse = tl.load(lse + at, is_real, -1e30)
                values = tl.load(partial_out + at * S.value_dim + d, is_real & mask, 0.0)
                new_max = tl.maximum(row_max, part_lse)
                weight, rescale = tl.exp2(part_lse - new_max), tl.exp2(row_max - new_max)
                merged = merged * rescale + weight * values
                row_max, row_sum = new_max, row_sum * rescale + weight
        if sinks is not None:
            row_sum += tl.exp2(sink - row_max)
        tl.store(out + ((start + token) * S.heads + head) * S.value_dim + d, merged / row_sum, mask)


def decode_attention(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    shape: AttentionShape,
    sinks: Tensor | None,
) -> None:
    """Fills `out` for the batch's short spans, whose number and lengths it reads on the device."""
    spans, tokens = batch.max_short_spans, batch.short_span_len
    group, head_bytes = shape.heads // shape.kv_heads, shape.largest_dim * queries.element_size()
    max_queries = max(min(_TILE_BYTES // head_bytes, _MAX_QUERIES), 16)
    if shape.is_fp8 and head_bytes > 256:  # two warps have too few registers for more
        max_queries = 16
    # With 32 keys, each of four warps has its own 8 columns of the scores.
    min_keys = 32 if queries.element_size() == 2 else 16
    q_heads = max(min(triton.next_power_of_2(group), max_queries // tokens), 16 // tokens)
    head_tiles = shape.kv_heads * triton.cdiv(group, q_heads)
    config = _launch_config(tokens * q_heads, shape)
    keys = min(max(_TILE_BYTES // head_bytes, min_keys), 128)
    tiling = _Tiling(
        spans=triton.next_power_of_2(len(batch.block_tables)),
        tokens=tokens,
        q_heads=q_heads,
        keys=keys,
        programs=min(max(config.programs // head_tiles, 1), _MAX_SPLITS),
        splits_spans=not 0 < shape.window <= keys,
        merged_heads=_MERGED_HEADS * 128 // max(shape.padded_value_dim, 128),
    )
    slots = 2 * tiling.programs
    partial_out = out.new_empty(slots, tokens, shape.heads, shape.value_dim, dtype=torch.float32)
    lse = partial_out.new_empty(slots, tokens, shape.heads)
    shares_prefixes = batch.shared_prefixes and not shape.window
    prefix = prefix_attention(queries, cache, batch, shape) if shares_prefixes else [None] * 3
    work = batch.query_start_loc, batch.seq_lens, batch.counts
    _decode_attention[head_tiles, tiling.programs](
        out,
        partial_out,
        lse,
        queries,
        queries.stride(0),
        sinks,
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        batch.rows,
        *work,
        *prefix,
        shape,
        tiling,
        num_warps=config.warps,
        num_stages=config.stages,
        maxnreg=config.max_registers,
        launch_pdl=USE_PDL,
    )
    if not tiling.splits_spans:
        return
    grid = triton.cdiv(shape.heads, tiling.merged_heads), spans, min(tokens, _MERGE_PROGRAMS)
    _merge_decode_splits[grid](
        out,
        partial_out,
        lse,
        sinks,
        *work,
        prefix[2],
        shape,
        tiling,
        maxnreg=_MERGE_REGISTERS,
        launch_pdl=USE_PDL,
    )
