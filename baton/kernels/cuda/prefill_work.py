"""Divides the attention of a batch's chunks into parts, on the device, and merges their results.

A part is a tile of the queries that share a KV head. A small chunk far into a prompt gives too few
tiles to fill the GPU. Then each tile's keys are split among several parts, which write to scratch
slots. A second kernel merges those by their log-sum-exp (`lse`).

With a window, a tile's keys start near the first that its first query sees.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from baton.kernels.cuda.online_softmax import load_sinks
from baton.kernels.cuda.pdl import pdl_wait

MERGED_QUERIES = tl.constexpr(16)  # in a program
# A thread may copy this many adjacent keys after it looks up one block. So a part begins at a
# multiple of it, if the block size is one.
KEY_RUN = tl.constexpr(16)


class TileConfig(NamedTuple):
    """The tile sizes and launch options of a kernel for one kind of GPU."""

    queries: int
    keys: int
    warps: int
    stages: int
    programs: int  # that the GPU runs at once
    split_keys: int = 256  # the fewest keys in a part of a split tile


class Chunks(NamedTuple):
    """The spans of a batch that follow its short ones."""

    starts: tl.tensor
    lengths: tl.tensor
    first_span: tl.tensor
    end_span: tl.tensor
    cost: tl.tensor  # of all their tiles


class Chunk(NamedTuple):
    """One chunk: its first token, its tokens, its sequence's length, and its work."""

    start: tl.tensor
    size: tl.tensor
    length: tl.tensor
    tiles: tl.tensor  # for each KV head
    cost: tl.tensor  # of a tile


class Part(NamedTuple):
    """A tile of one chunk's queries, and the range of keys that it attends to."""

    span: tl.tensor
    chunk: Chunk
    first_query: tl.tensor  # in the chunk, where queries are ordered by token and then by head
    begin: tl.tensor
    unmasked_begin: tl.tensor  # is `begin`, unless there is a window
    unmasked_end: tl.tensor  # every query sees the keys between these two, which are whole tiles
    end: tl.tensor
    slot: tl.tensor  # of its partial result, or -1 if it has all of the tile's keys


@triton.constexpr_function
def _key_alignment(block: int) -> int:
    """Rounding a key down to a multiple of this keeps it in its block."""
    return math.gcd(block, KEY_RUN.value)


@triton.jit
def _chunk(
    starts: tl.tensor, lengths: tl.tensor, span: tl.tensor, S: tl.constexpr, T: tl.constexpr
) -> Chunk:
    start = tl.load(starts + span)
    size, length = tl.load(starts + span + 1) - start, tl.load(lengths + span)
    tiles = tl.cdiv(size * (S.heads // S.kv_heads), T.queries)
    keys = tl.minimum(length, S.window) if S.window else length
    return Chunk(start, size, length, tiles, keys // T.split_keys + 1)


@triton.jit
def _num_splits(chunk: Chunk, chunks: Chunks, SLOTS: tl.constexpr) -> tl.tensor:
    """Returns a tile's share of the slots, rounded down so that all split tiles fit in them."""
    return tl.maximum(tl.minimum(SLOTS * chunk.cost // chunks.cost, chunk.cost - 1), 1)


@triton.jit
def find_chunks(
    starts: tl.tensor, lengths: tl.tensor, counts: tl.tensor, S: tl.constexpr, T: tl.constexpr
) -> Chunks:
    first_span, end_span, cost = tl.load(counts), tl.load(counts + 1), 0
    # A scalar loop: after a reduction ptxas cannot tell that threads agree, and spills registers.
    for span in range(first_span, end_span):
        chunk = _chunk(starts, lengths, span, S, T)
        cost += chunk.tiles * chunk.cost
    return Chunks(starts, lengths, first_span, end_span, tl.maximum(cost, 1))


@triton.jit
def count_parts(chunks: Chunks, S: tl.constexpr, T: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    parts = 0
    for span in range(chunks.first_span, chunks.end_span):
        chunk = _chunk(chunks.starts, chunks.lengths, span, S, T)
        parts += chunk.tiles * _num_splits(chunk, chunks, SLOTS)
    return parts


@triton.jit
def find_part(
    chunks: Chunks, index: tl.tensor, S: tl.constexpr, T: tl.constexpr, SLOTS: tl.constexpr
) -> Part:
    """Returns the part with this index, which is below `count_parts`."""
    GROUP: tl.constexpr = S.heads // S.kv_heads
    span, first_slot = chunks.first_span, 0
    chunk = _chunk(chunks.starts, chunks.lengths, span, S, T)
    splits = _num_splits(chunk, chunks, SLOTS)
    while index >= chunk.tiles * splits:
        index -= chunk.tiles * splits
        first_slot += tl.where(splits > 1, chunk.tiles * splits, 0)
        span += 1
        chunk = _chunk(chunks.starts, chunks.lengths, span, S, T)
        splits = _num_splits(chunk, chunks, SLOTS)

    # The last queries have the most keys, so their tiles start first.
    first = (chunk.tiles - 1 - index // splits) * T.queries
    context_len = chunk.length - chunk.size
    visible_keys = tl.minimum(context_len + (first + T.queries - 1) // GROUP + 1, chunk.length)
    first_position, first_key = context_len + first // GROUP, 0
    if S.window:
        ALIGNMENT: tl.constexpr = _key_alignment(S.block)
        first_key = tl.maximum(first_position + 1 - S.window, 0) // ALIGNMENT * ALIGNMENT
    keys_per_split = tl.cdiv(visible_keys - first_key, splits * T.keys) * T.keys
    begin = first_key + index % splits * keys_per_split
    end = tl.minimum(begin + keys_per_split, visible_keys)
    unmasked_end = first_key + (first_position - first_key) // T.keys * T.keys
    unmasked_begin, unmasked_end = begin, tl.maximum(tl.minimum(unmasked_end, end), begin)
    if S.window:  # the last query's window starts last
        hidden_tiles = tl.cdiv(tl.maximum(visible_keys - S.window - begin, 0), T.keys)
        unmasked_begin = tl.minimum(begin + hidden_tiles * T.keys, unmasked_end)
    slot = tl.where(splits > 1, first_slot + index, -1)
    return Part(span, chunk, first, begin, unmasked_begin, unmasked_end, end, slot)


@triton.jit
def _head(index: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the heads of a chunk's queries `index`, for this program's KV head."""
    GROUP: tl.constexpr = S.heads // S.kv_heads
    return tl.program_id(0) * GROUP + index % GROUP


@triton.jit
def query_offsets(
    index: tl.tensor, chunk: Chunk, token_stride: tl.tensor, DIM: tl.constexpr, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of a chunk's queries `index`, or of their results, and which exist."""
    GROUP: tl.constexpr = S.heads // S.kv_heads
    token = (chunk.start + index // GROUP).to(tl.int64)
    return token * token_stride + _head(index, S) * DIM, index < chunk.size * GROUP


@triton.jit
def sink_weight(
    sinks: tl.tensor, index: tl.tensor, row_max: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Returns what the sinks add to the `row_sum` of a chunk's queries `index`."""
    return tl.exp2(load_sinks(sinks, _head(index, S), S) - row_max)


@triton.jit
def merge_prefill_splits(
    out: tl.tensor,
    partial_out: tl.tensor,  # [SLOTS, kv_heads, queries, value_dim]
    lse: tl.tensor,
    sinks: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    chunks = find_chunks(starts, lengths, counts, S, T)
    row = tl.program_id(1) * MERGED_QUERIES + tl.arange(0, MERGED_QUERIES)[:, None]
    d, tile, slot = tl.arange(0, S.padded_value_dim)[None, :], tl.program_id(2), 0
    pdl_wait()
    for span in range(chunks.first_span, chunks.end_span):
        chunk = _chunk(starts, lengths, span, S, T)
        splits = _num_splits(chunk, chunks, SLOTS)
        split_tiles = tl.where(splits > 1, chunk.tiles, 0)
        if (tile >= 0) & (tile < split_tiles):
            index = (chunk.tiles - 1 - tile) * T.queries + row
            at, is_real = query_offsets(index, chunk, S.heads * S.value_dim, S.value_dim, S)
            mask = is_real & (d < S.value_dim)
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
                values = tl.load(partial_out + (partial + row) * S.value_dim + d, mask, 0.0)
                new_max = tl.maximum(row_max, part_lse)
                weight, rescale = tl.exp2(part_lse - new_max), tl.exp2(row_max - new_max)
                merged = merged * rescale + weight * values
                row_max, row_sum = new_max, row_sum * rescale + weight
            if sinks is not None:
                row_sum += sink_weight(sinks, index, row_max, S)
            tl.store(out + at + d, merged / row_sum, mask)
        tile, slot = tile - split_tiles, slot + split_tiles * splits
