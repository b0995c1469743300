"""Attention for spans of one token.

A program reads one KV head for all the query heads that share it. When that gives too few programs
to fill the GPU, each sequence is split among several, and a second kernel merges their parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import PagedBatch
from baton.kernels.cuda.softmax_tile import Shape, attend

_PROGRAMS_WANTED = 512
_MAX_SPLITS = 32
_TILE_BYTES = 16 << 10
_WARPS, _STAGES = 4, 3


@triton.jit(do_not_specialize=["splits"])
def _attend_part(
    out: tl.tensor,
    log_totals: tl.tensor,  # None if there is one part, which is then the result
    qkv: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head, split, span = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(lengths + span)
    table = block_tables + tl.load(rows + span).to(tl.int64) * S.table_width
    share = tl.cdiv(length, splits * KEYS) * KEYS

    member, d = tl.arange(0, PADDED_GROUP), tl.arange(0, S.padded_dim)[None, :]
    head = kv_head * (S.heads // S.kv_heads) + member
    in_group = member < S.heads // S.kv_heads
    inside = in_group[:, None] & (d < S.dim)
    qkv += (span * (S.heads + 2 * S.kv_heads) + head[:, None]) * S.dim + d

    query = tl.load(qkv, inside, 0.0)
    summed = tl.zeros(query.shape, tl.float32)
    best = tl.full([PADDED_GROUP], -1e30, tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    position = tl.zeros([PADDED_GROUP], tl.int32) + length
    begin, end = split * share, tl.minimum(split * share + share, length)
    summed, best, total = attend(
        query, position, summed, best, total, cache, table, kv_head, begin, end, S, KEYS, True
    )

    total = tl.maximum(total, 1e-30)  # an empty part
    part = (span * S.heads + head) * splits + split
    tl.store(out + part[:, None] * S.dim + d, summed / total[:, None], inside)
    if log_totals is not None:
        tl.store(log_totals + part, best + tl.log2(total), in_group)


@triton.jit(do_not_specialize=["splits"])
def _merge_parts(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    split, d = tl.arange(0, MAX_SPLITS), tl.arange(0, S.padded_dim)
    part = tl.program_id(0) * splits + split
    log_total = tl.load(log_totals + part, split < splits, float("-inf"))
    inside = (split < splits)[:, None] & (d < S.dim)[None, :]
    values = tl.load(parts + part[:, None] * S.dim + d[None, :], inside, 0.0)
    weight = tl.exp2(log_total - tl.max(log_total))
    merged = tl.sum(values * weight[:, None], 0) / tl.sum(weight)
    tl.store(out + tl.program_id(0) * S.dim + d, merged, d < S.dim)


def attend_singles(
    out: Tensor, qkv: Tensor, cache: Tensor, batch: PagedBatch, shape: Shape
) -> None:
    spans = batch.singles
    splits = min(max(_PROGRAMS_WANTED // (spans * shape.kv_heads), 1), _MAX_SPLITS)
    parts, log_totals = out, None
    if splits > 1:
        parts = out.new_empty(spans, shape.heads, splits, shape.dim, dtype=torch.float32)
        log_totals = parts.new_empty(spans, shape.heads, splits)
    _attend_part[shape.kv_heads, splits, spans](
        parts,
        log_totals,
        qkv,
        cache,
        batch.block_tables,
        batch.rows,
        batch.lengths,
        splits,
        shape,
        max(16, triton.next_power_of_2(shape.heads // shape.kv_heads)),
        min(_TILE_BYTES // (shape.padded_dim * cache.element_size()), 128),
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    if splits > 1:
        _merge_parts[spans * shape.heads,](out, parts, log_totals, splits, shape, _MAX_SPLITS)
