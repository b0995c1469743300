"""Attention to the prefixes that groups of short spans share, as in Hydragen.

A program takes a tile of a group's queries and a part of the prefix's keys, so the keys are read
once for the tile and not once for each span. It writes a partial result for each query. Decode
attention then starts from those results, and goes on with each span's own keys. It alone
applies the sinks. A layer with a window does not come here.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.online_softmax import AttentionShape, attend_to_keys, start_softmax
from baton.kernels.cuda.pdl import IS_HOPPER, USE_PDL, pdl_wait
from baton.kernels.metadata import (
    PREFIX_PART_FIELDS,
    PREFIX_PARTS,
    PREFIX_TILE_TOKENS,
    AttentionMetadata,
)

_TOKENS = tl.constexpr(PREFIX_TILE_TOKENS)
_FIELDS = tl.constexpr(PREFIX_PART_FIELDS)


class PrefixResults(NamedTuple):
    """The partial results of the queries that are in a group, by slot."""

    out: Tensor  # [slots, heads, value_dim]
    lse: Tensor  # [slots, heads]: the log-sum-exp of the scores, to base 2
    spans: Tensor  # as in `SharedPrefixMetadata`


class _TileConfig(NamedTuple):
    """The tile sizes and launch options."""

    heads: int  # the most query heads of one KV head that a program takes
    keys: int
    warps: int
    stages: int


def _tile_config(dim: int, dtype: torch.dtype) -> _TileConfig:
    if IS_HOPPER and dtype.itemsize == 2:
        if dim <= 256:  # as many stages as shared memory holds
            return _TileConfig(4, 64, 8, 6 if dim <= 128 else 3)
        return _TileConfig(1, 32, 4, 3)
    # These fit the 100 KB of shared memory that every card has.
    head_bytes = dim * dtype.itemsize
    if head_bytes <= 256:
        return _TileConfig(2, 64, 4, 2)
    return _TileConfig(1, 32 if head_bytes <= 1024 else 16, 4, 1)


@triton.jit(do_not_specialize=["table_width"])
def _prefix_attention(
    out: tl.tensor,
    lse: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    num_parts: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = S.heads // S.kv_heads
    index, d = tl.arange(0, _TOKENS * Q_HEADS), tl.arange(0, S.padded_dim)[None, :]
    kv_head, member = tl.program_id(0) % S.kv_heads, index // Q_HEADS
    head_in_group = tl.program_id(0) // S.kv_heads * Q_HEADS + index % Q_HEADS
    head, end_part = kv_head * GROUP + head_in_group, tl.load(num_parts)
    value_d = tl.arange(0, S.padded_value_dim)[None, :]
    pdl_wait()
    for number in range(tl.program_id(1), end_part, tl.num_programs(1)):
        part = parts + number * _FIELDS
        is_real = (member < tl.load(part + 1)) & (head_in_group < GROUP)
        token = tl.load(tokens + tl.load(part) + member, is_real, 0)
        at = token * query_stride + head * S.dim
        query = tl.load(queries + at[:, None] + d, is_real[:, None] & (d < S.dim), 0.0)
        table = block_tables + tl.load(part + 2).to(tl.int64) * table_width
        begin, end = tl.load(part + 3), tl.load(part + 4)

        acc, row_max, row_sum = start_softmax(_TOKENS * Q_HEADS, S)
        # Every query follows every key, so there is no mask and its positions do not matter.
        acc, row_max, row_sum = attend_to_keys(
            query, index, acc, row_max, row_sum, cache, table, kv_head, begin, end, S, KEYS, False
        )
        at = (tl.load(part + 5) + member * tl.load(part + 6)) * S.heads + head
        mask = is_real[:, None] & (value_d < S.value_dim)
        tl.store(out + at[:, None] * S.value_dim + value_d, acc / row_sum[:, None], mask)
        tl.store(lse + at, row_max + tl.log2(row_sum), is_real)


@triton.jit
def merge_prefix_results(
    out: tl.tensor,  # this and `lse` are those of `PrefixResults`
    lse: tl.tensor,
    first_slot: tl.tensor,  # [queries]
    splits: tl.tensor,
    head: tl.tensor,  # [queries]
    is_real: tl.tensor,  # [queries]
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the state of the online softmax after a shared prefix, for `attend_to_keys`."""
    d = tl.arange(0, S.padded_value_dim)[None, :]
    mask = is_real[:, None] & (d < S.value_dim)
    acc, row_max, row_sum = start_softmax(head.shape[0], S)
    # Unrolled, so that the loads of several parts are in flight, as far as registers allow.
    UNROLL: tl.constexpr = 4 if head.shape[0] <= 16 and S.padded_value_dim <= 128 else 1
    for split in tl.range(splits, loop_unroll_factor=UNROLL):
        at = (first_slot + split) * S.heads + head
        part_lse = tl.load(lse + at, is_real, -1e30)
        values = tl.load(out + at[:, None] * S.value_dim + d, mask, 0.0)
        new_max = tl.maximum(row_max, part_lse)
        weight, rescale = tl.exp2(part_lse - new_max), tl.exp2(row_max - new_max)
        acc = acc * rescale[:, None] + weight[:, None] * values
        row_max, row_sum = new_max, row_sum * rescale + weight
    return acc, row_max, row_sum


def prefix_attention(
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    shape: AttentionShape,
) -> PrefixResults:
    """Attends to the batch's shared prefixes."""
    shared, group = batch.shared_prefixes, shape.heads // shape.kv_heads
    assert shared
    config = _tile_config(shape.largest_dim, queries.dtype)
    q_heads = min(triton.next_power_of_2(group), config.heads)
    slots = len(shared.tokens) + PREFIX_PARTS * PREFIX_TILE_TOKENS
    out = queries.new_empty(slots, shape.heads, shape.value_dim)
    lse = out.new_empty(slots, shape.heads, dtype=torch.float32)
    _prefix_attention[shape.kv_heads * triton.cdiv(group, q_heads), PREFIX_PARTS](
        out,
        lse,
        queries,
        queries.stride(0),
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        shared.num_parts,
        shared.parts,
        shared.tokens,
        shape,
        q_heads,
        config.keys,
        num_warps=min(config.warps, max(2 * q_heads, 4)),
        num_stages=config.stages,
        launch_pdl=USE_PDL,
    )
    return PrefixResults(out, lse, shared.spans)
