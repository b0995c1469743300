"""Attention for spans of one token.

A program reads one KV head for all the query heads that share it. When that gives too few programs
to fill the GPU, each sequence is split among several, and a second kernel merges their parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import PagedBatch
from baton.kernels.cuda.early_launch import LAUNCHES_EARLY, follow
from baton.kernels.cuda.softmax_tile import Shape, attend

_PROGRAMS_WANTED = tl.constexpr(512)
_MAX_SPLITS = tl.constexpr(32)
_TILE_BYTES = 16 << 10
_WARPS, _STAGES = 4, 3


@triton.jit
def _splits(singles: tl.tensor, S: tl.constexpr) -> tl.tensor:
    wanted = _PROGRAMS_WANTED // S.kv_heads // tl.maximum(singles, 1)
    return tl.minimum(tl.maximum(wanted, 1), _MAX_SPLITS)


@triton.jit(do_not_specialize=["table_width"])
def _attend_part(
    out: tl.tensor,
    parts: tl.tensor,  # [spans * splits, heads, dim]; a sequence in one part goes straight out
    log_totals: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    S: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head, part = tl.program_id(0), tl.program_id(1)
    singles = tl.load(counts)
    splits = _splits(singles, S)
    span, split = part // splits, part % splits
    length = tl.load(lengths + span, span < singles, 0)
    table = block_tables + tl.load(rows + span, span < singles, 0).to(tl.int64) * table_width
    share = tl.cdiv(length, splits * KEYS) * KEYS
    follow()
    if span >= singles:
        return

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
    at = part * S.heads + head
    if splits == 1:
        tl.store(out + at[:, None] * S.dim + d, summed / total[:, None], inside)
    else:
        tl.store(parts + at[:, None] * S.dim + d, summed / total[:, None], inside)
        tl.store(log_totals + at, best + tl.log2(total), in_group)


@triton.jit
def _merge_parts(
    out: tl.tensor, parts: tl.tensor, log_totals: tl.tensor, counts: tl.tensor, S: tl.constexpr
) -> None:
    head, span = tl.program_id(0), tl.program_id(1)
    singles = tl.load(counts)
    splits = _splits(singles, S)
    follow()
    if (span >= singles) | (splits == 1):
        return
    split, d = tl.arange(0, _MAX_SPLITS), tl.arange(0, S.padded_dim)
    at = (span * splits + split) * S.heads + head
    log_total = tl.load(log_totals + at, split < splits, float("-inf"))
    inside = (split < splits)[:, None] & (d < S.dim)[None, :]
    values = tl.load(parts + at[:, None] * S.dim + d[None, :], inside, 0.0)
    weight = tl.exp2(log_total - tl.max(log_total))
    merged = tl.sum(values * weight[:, None], 0) / tl.sum(weight)
    tl.store(out + (span * S.heads + head) * S.dim + d, merged, d < S.dim)


def attend_singles(
    out: Tensor, qkv: Tensor, cache: Tensor, batch: PagedBatch, shape: Shape
) -> None:
    """The kernels divide the work by the count on the device, so these grids are upper bounds."""
    spans = batch.most_singles
    most_parts = min(_PROGRAMS_WANTED.value // shape.kv_heads, spans * _MAX_SPLITS.value)
    parts = out.new_empty(most_parts, shape.heads, shape.dim, dtype=torch.float32)
    log_totals = parts.new_empty(most_parts, shape.heads)
    _attend_part[shape.kv_heads, max(spans, most_parts)](
        out,
        parts,
        log_totals,
        qkv,
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        batch.rows,
        batch.lengths,
        batch.counts,
        shape,
        max(16, triton.next_power_of_2(shape.heads // shape.kv_heads)),
        min(_TILE_BYTES // (shape.padded_dim * cache.element_size()), 128),
        num_warps=_WARPS,
        num_stages=_STAGES,
        launch_pdl=LAUNCHES_EARLY,
    )
    if split_spans := min(spans, most_parts // 2):
        _merge_parts[shape.heads, split_spans](
            out, parts, log_totals, batch.counts, shape, launch_pdl=LAUNCHES_EARLY
        )
