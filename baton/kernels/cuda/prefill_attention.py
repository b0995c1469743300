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
    MERGED_QUERIES,
    TileConfig,
    count_parts,
    find_chunks,
    find_part,
    merge_prefill_splits,
    query_offsets,
)
from baton.kernels.metadata import AttentionMetadata

_TYPICAL_CHUNKS = 4  # in a graph's batch; with more, programs take several tiles each
_MAX_WAVES = 4  # of programs, each of which has to walk through all the chunks


@cache
def _select_kernel(
    device: torch.device, dtype: torch.dtype, shape: AttentionShape
) -> tuple[triton.JITFunction, TileConfig]:
    if shape.padded_dim * dtype.itemsize > 256:
        return _prefill_attention, TileConfig(32, 32, 4, 1, 128)
    if device.type == "cpu":  # Triton's interpreter, which is slow for each program
        return _prefill_attention, TileConfig(64, 64, 4, 2, 16)
    if not IS_HOPPER or dtype.itemsize != 2:  # this fits the 100 KB that every card can share
        return _prefill_attention, TileConfig(64, 64, 4, 2, 128)
    from baton.kernels.cuda.prefill_hopper import KEY_RUN, prefill_attention_hopper

    if shape.is_fp8 or shape.dim not in (64, 128) or shape.block % KEY_RUN.value:
        return _prefill_attention, TileConfig(256, 64, 8, 5, 132)
    return prefill_attention_hopper, TileConfig(128, 128, 4, 3, 132, split_keys=768)


@triton.jit(do_not_specialize=["table_width"])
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
    S: tl.constexpr,
    T: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    QUERIES: tl.constexpr = T.queries
    KEYS: tl.constexpr = T.keys
    chunks = find_chunks(starts, lengths, counts, S, T)
    num_parts = count_parts(chunks, S, T, SLOTS)
    kv_head, row, d = tl.program_id(0), tl.arange(0, QUERIES), tl.arange(0, S.padded_dim)[None, :]
    pdl_wait()
    for index in range(tl.program_id(1), num_parts, tl.num_programs(1)):
        span, chunk, first, begin, unmasked_end, end, slot = find_part(chunks, index, S, T, SLOTS)
        table = block_tables + tl.load(rows + span).to(tl.int64) * table_width
        at, is_real = query_offsets(first + row, chunk, S, S.heads + 2 * S.kv_heads)
        mask = is_real[:, None] & (d < S.dim)
        query = tl.load(qkv + at[:, None] + d, mask, 0.0)
        position = chunk.length - chunk.size + (first + row) // (S.heads // S.kv_heads)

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

        row_sum, in_slot = tl.maximum(row_sum, 1e-30), (slot * S.kv_heads + kv_head) * QUERIES + row
        at, _ = query_offsets(first + row, chunk, S, S.heads)
        target = tl.where(slot < 0, out, partial_out) + tl.where(slot < 0, at, in_slot * S.dim)
        # From 3.8 on, Triton forgets that a chosen pointer is aligned, and would store by element.
        tl.store(tl.multiple_of(target[:, None] + d, [1, 16]), acc / row_sum[:, None], mask)
        if slot >= 0:
            tl.store(lse + in_slot, row_max + tl.log2(row_sum))


def prefill_attention(
    out: Tensor,
    qkv: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    shape: AttentionShape,
    **overrides: int,
) -> None:
    """Fills `out` for the batch's chunks. `overrides` replaces fields of the tile config.

    The kernels read the chunks' sizes on the device, so their grids are upper bounds.
    """
    kernel, config = _select_kernel(qkv.device, qkv.dtype, shape)
    config = config._replace(**overrides)
    if batch.chunks is None:
        tokens, expected_chunks, may_split = len(qkv), _TYPICAL_CHUNKS, True
    else:
        tokens, expected_chunks = sum(size for size, _ in batch.chunks), len(batch.chunks)
        may_split = any(length >= 2 * config.split_keys for _, length in batch.chunks)
    slots = max(config.programs // shape.kv_heads, 2)
    tiles = tokens * shape.heads // (shape.kv_heads * config.queries) + expected_chunks
    partial_out = out.new_empty(slots, shape.kv_heads, config.queries, shape.dim)
    lse = out.new_empty(partial_out.shape[:-1], dtype=torch.float32)
    work = batch.query_start_loc, batch.seq_lens, batch.counts, shape, config, slots
    kernel[shape.kv_heads, min(tiles + slots * may_split, _MAX_WAVES * slots)](
        out,
        partial_out,
        lse,
        qkv,
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        batch.rows,
        *work,
        num_warps=config.warps,
        num_stages=config.stages,
        launch_pdl=USE_PDL,
    )
    if may_split:
        grid = shape.kv_heads, config.queries // MERGED_QUERIES.value, slots // 2
        merge_prefill_splits[grid](out, partial_out, lse, *work, launch_pdl=USE_PDL)
