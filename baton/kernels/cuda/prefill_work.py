"""Divides the attention of a batch's chunks into parts, on the device, and merges their results.

A part is a tile of the queries that share a KV head. A small chunk far into a prompt gives too few
tiles to fill the GPU. Then each tile's keys are split among several parts, which write to scratch
slots. A second kernel merges those by their log-sum-exp (`lse`).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from baton.kernels.cuda.pdl import pdl_wait

MERGED_QUERIES = tl.constexpr(16)  # in a program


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
    unmasked_end: tl.tensor  # every query sees the keys up to here, which are whole tiles
    end: tl.tensor
    slot: tl.tensor  # of its partial result, or -1 if it has all of the tile's keys


@triton.jit
def _chunk(
    starts: tl.tensor, lengths: tl.tensor, span: tl.tensor, S: tl.constexpr, T: tl.constexpr
) -> Chunk:
    start = tl.load(starts + span)
    size, length = tl.load(starts + span + 1) - start, tl.load(lengths + span)
    tiles = tl.cdiv(size * (S.heads // S.kv_heads), T.queries)
    return Chunk(start, size, length, tiles, length // T.split_keys + 1)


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
    keys_per_split = tl.cdiv(visible_keys, splits * T.keys) * T.keys
    begin = index % splits * keys_per_split
    end = tl.minimum(begin + keys_per_split, visible_keys)
    unmasked_end = (context_len + first // GROUP) // T.keys * T.keys
    unmasked_end = tl.maximum(tl.minimum(unmasked_end, end), begin)
    slot = tl.where(splits > 1, first_slot + index, -1)
    return Part(span, chunk, first, begin, unmasked_end, end, slot)


@triton.jit
def query_offsets(
    index: tl.tensor, chunk: Chunk, S: tl.constexpr, TOKEN_HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of a chunk's queries `index` for this KV head, and which exist."""
    GROUP: tl.constexpr = S.heads // S.kv_heads
    token, head = chunk.start + index // GROUP, tl.program_id(0) * GROUP + index % GROUP
    return (token.to(tl.int64) * TOKEN_HEADS + head) * S.dim, index < chunk.size * GROUP


@triton.jit
def merge_prefill_splits(
    out: tl.tensor,
    partial_out: tl.tensor,  # [SLOTS, kv_heads, queries, dim]
    lse: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    chunks = find_chunks(starts, lengths, counts, S, T)
    row = tl.program_id(1) * MERGED_QUERIES + tl.arange(0, MERGED_QUERIES)[:, None]
    d, tile, slot = tl.arange(0, S.padded_dim)[None, :], tl.program_id(2), 0
    pdl_wait()
    for span in range(chunks.first_span, chunks.end_span):
        chunk = _chunk(starts, lengths, span, S, T)
        splits = _num_splits(chunk, chunks, SLOTS)
        split_tiles = tl.where(splits > 1, chunk.tiles, 0)
        if (tile >= 0) & (tile < split_tiles):
            at, is_real = query_offsets(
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
