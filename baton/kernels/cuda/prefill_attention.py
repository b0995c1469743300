"""Attention for the chunks of prompts, which may follow KV from earlier steps.

`prefill_work` divides them into parts. The kernel here takes any GPU and cache format, and the one
in `prefill_hopper` is faster where it applies.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.online_softmax import AttentionShape, attend_to_keys, start_softmax
from baton.kernels.cuda.pdl import IS_HOPPER, USE_PDL, pdl_wait
from baton.kernels.cuda.prefill_work import (
    KEY_RUN,
    MERGED_QUERIES,
    TileConfig,
    count_parts,
    find_chunks,
    find_part,
    merge_prefill_splits,
    query_offsets,
    sink_weight,
)
from baton.kernels.metadata import AttentionMetadata

_TYPICAL_CHUNKS = 4  # in a graph's batch; with more, programs take several tiles each
_MAX_WAVES = 4  # of programs, each of which has to walk through all the chunks


@cache
def _select_kernel(
    device: torch.device, dtype: torch.dtype, shape: AttentionShape
) -> tuple[triton.JITFunction, TileConfig]:
    head_bytes = shape.largest_dim * dtype.itemsize
    if device.type == "cpu":  # Triton's interpreter, which is slow for each program
        return _prefill_attention, TileConfig(64, 64, 4, 2, 16)
    if not IS_HOPPER or dtype.itemsize != 2:  # these fit the 100 KB that every card can share
        if head_bytes <= 256:
            return _prefill_attention, TileConfig(64, 64, 4, 2, 128)
        size = 32 if head_bytes <= 1024 else 16
        return _prefill_attention, TileConfig(size, size, 4, 1, 128)

    fits_gluon = shape.dim == shape.value_dim and shape.dim in (64, 128, 256)
    fits_gluon &= not shape.looks_ahead
    if fits_gluon and not shape.is_fp8 and shape.block % KEY_RUN.value == 0:
        from baton.kernels.cuda.prefill_hopper import prefill_attention_hopper

        # With heads of 256, `acc` takes 128 of a thread's 232 registers, and a stage 64 KB.
        keys, stages = (64, 2) if shape.dim == 256 else (128, 3)
        return prefill_attention_hopper, TileConfig(128, keys, 4, stages, 132, split_keys=768)
    # In each of these, `acc` takes at most 128 registers of a thread.
    if shape.largest_dim <= 128:
        return _prefill_attention, TileConfig(256, 64, 8, 5, 132)
    if shape.largest_dim == 256:
        return _prefill_attention, TileConfig(128, 64, 8, 3, 132)
    return _prefill_attention, TileConfig(64, 32, 8, 3, 132)


@triton.jit(do_not_specialize=["table_width"])
def _prefill_attention(
    out: tl.tensor,
    partial_out: tl.tensor,  # [SLOTS, kv_heads, queries, value_dim]; unused with one split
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
    S: tl.constexpr,
    T: tl.constexpr,
    SLOTS: tl.constexpr,
    lookahead: tl.tensor = None,
) -> None:
    QUERIES: tl.constexpr = T.queries
    KEYS: tl.constexpr = T.keys
    chunks = find_chunks(starts, lengths, counts, S, T)
    num_parts = count_parts(chunks, S, T, SLOTS)
    kv_head, row, d = tl.program_id(0), tl.arange(0, QUERIES), tl.arange(0, S.padded_dim)[None, :]
    value_d = tl.arange(0, S.padded_value_dim)[None, :]
    pdl_wait()
    for index in range(tl.program_id(1), num_parts, tl.num_programs(1)):
        part = find_part(chunks, index, S, T, SLOTS)
        chunk, slot, query_index = part.chunk, part.slot, part.first_query + row
        table = block_tables + tl.load(rows + part.span).to(tl.int64) * table_width
        at, is_real = query_offsets(query_index, chunk, query_stride, S.dim, S)
        query = tl.load(queries + at[:, None] + d, is_real[:, None] & (d < S.dim), 0.0)
        token = query_index // (S.heads // S.kv_heads)
        own = chunk.length - chunk.size + token
        if S.looks_ahead:
            last = own + tl.load(lookahead + chunk.start + token, is_real, 0)
            position = own, last
            # The part that ends with the tile's own keys takes the later ones too.
            is_last = (part.begin < part.end) & (part.end > tl.max(tl.where(is_real, own, 0)))
            end = tl.where(is_last, tl.max(tl.where(is_real, last, 0)) + 1, part.end)
        else:
            position, end = own, part.end

        acc, row_max, row_sum = start_softmax(QUERIES, S)
        # The keys at the window's start need a mask, the next ones none, and the last ones a mask.
        bounds = part.begin, part.unmasked_begin, part.unmasked_end, end
        for phase in tl.static_range(0 if S.window else 1, 3):
            acc, row_max, row_sum = attend_to_keys(
                query,
                position,
                acc,
                row_max,
                row_sum,
                cache,
                table,
                kv_head,
                bounds[phase],
                bounds[phase + 1],
                S,
                KEYS,
                phase != 1,
            )

        row_sum, in_slot = tl.maximum(row_sum, 1e-30), (slot * S.kv_heads + kv_head) * QUERIES + row
        if sinks is not None:
            row_sum += tl.where(slot < 0, sink_weight(sinks, query_index, row_max, S), 0.0)
        at, _ = query_offsets(query_index, chunk, S.heads * S.value_dim, S.value_dim, S)
        at = tl.where(slot < 0, at, in_slot * S.value_dim)
        target = (tl.where(slot < 0, out, partial_out) + at)[:, None] + value_d
        mask = is_real[:, None] & (value_d < S.value_dim)
        # From 3.8 on, Triton forgets that a chosen pointer is aligned, and would store by element.
        tl.store(tl.multiple_of(target, [1, 16]), acc / row_sum[:, None], mask)
        if slot >= 0:
            tl.store(lse + in_slot, row_max + tl.log2(row_sum))


def prefill_attention(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    shape: AttentionShape,
    sinks: Tensor | None,
) -> None:
    """Fills `out` for the batch's chunks.

    The kernels read the chunks' sizes on the device, so their grids are upper bounds.
    """
    ahead = () if batch.lookahead is None else (batch.lookahead,)
    shape = shape._replace(looks_ahead=True) if ahead else shape
    kernel, config = _select_kernel(queries.device, queries.dtype, shape)
    if batch.chunks is None:
        tokens, expected_chunks, may_split = len(queries), _TYPICAL_CHUNKS, True
    else:
        tokens, expected_chunks = sum(size for size, _ in batch.chunks), len(batch.chunks)
        may_split = any(length >= 2 * config.split_keys for _, length in batch.chunks)
    may_split &= not 0 < shape.window < 2 * config.split_keys
    slots = max(config.programs // shape.kv_heads, 2)
    tiles = tokens * shape.heads // (shape.kv_heads * config.queries) + expected_chunks
    partial_out = out.new_empty(slots, shape.kv_heads, config.queries, shape.value_dim)
    lse = out.new_empty(partial_out.shape[:-1], dtype=torch.float32)
    work = batch.query_start_loc, batch.seq_lens, batch.counts, shape, config, slots
    kernel[shape.kv_heads, min(tiles + slots * may_split, _MAX_WAVES * slots)](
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
        *ahead,
        num_warps=config.warps,
        num_stages=config.stages,
        launch_pdl=USE_PDL,
    )
    if may_split:
        grid = shape.kv_heads, config.queries // MERGED_QUERIES.value, slots // 2
        merge_prefill_splits[grid](out, partial_out, lse, sinks, *work, launch_pdl=USE_PDL)
