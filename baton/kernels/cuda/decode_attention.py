"""Attention for spans of one token or a few, which is bound by reading their KV.

A program reads one KV head for a span's tokens and the query heads that share it. When that gives
too few programs to fill the GPU, each sequence is split among several, and a second kernel merges
their parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.online_softmax import Shape, attend
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.metadata import AttentionMetadata

_PROGRAMS_WANTED = tl.constexpr(512)
_MAX_SPLITS = tl.constexpr(32)
_TILE_BYTES = 16 << 10
_WARPS, _STAGES = 4, 3
_FP8_WARPS, _FP8_STAGES = 2, 5  # a tile has half the bytes, so more of them have to be under way
_MOST_QUERIES = 64  # in a program
_MERGERS = 4  # share the tokens of a span


@triton.jit
def _splits(shorts: tl.tensor, S: tl.constexpr) -> tl.tensor:
    wanted = _PROGRAMS_WANTED // S.kv_heads // tl.maximum(shorts, 1)
    return tl.minimum(tl.maximum(wanted, 1), _MAX_SPLITS)


@triton.jit(do_not_specialize=["table_width"])
def _attend_part(
    out: tl.tensor,
    parts: tl.tensor,  # [spans * splits, TOKENS, heads, dim]; an only part goes straight out
    log_totals: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    MEMBERS: tl.constexpr,  # of a KV head's group of query heads, in a program
    KEYS: tl.constexpr,
) -> None:
    kv_head, part = tl.program_id(0) % S.kv_heads, tl.program_id(1)
    shorts = tl.load(counts)
    splits = _splits(shorts, S)
    span, split = part // splits, part % splits
    length, start = (
        tl.load(lengths + span, span < shorts, 0),
        tl.load(starts + span, span < shorts, 0),
    )
    size = tl.load(starts + span + 1, span < shorts, 0) - start
    table = block_tables + tl.load(rows + span, span < shorts, 0).to(tl.int64) * table_width
    share = tl.cdiv(length, splits * KEYS) * KEYS
    pdl_wait()
    if span >= shorts:
        return

    index, d = tl.arange(0, TOKENS * MEMBERS), tl.arange(0, S.padded_dim)[None, :]
    token, member = index // MEMBERS, tl.program_id(0) // S.kv_heads * MEMBERS + index % MEMBERS
    head = kv_head * (S.heads // S.kv_heads) + member
    is_real = (token < size) & (member < S.heads // S.kv_heads)
    inside = is_real[:, None] & (d < S.dim)
    qkv += ((start + token) * (S.heads + 2 * S.kv_heads) + head)[:, None] * S.dim + d

    query = tl.load(qkv, inside, 0.0)
    summed = tl.zeros(query.shape, tl.float32)
    best = tl.full(
        index.shape, -1e20, tl.float32
    )  # far above a hidden key: a part may have no other
    total = tl.zeros(index.shape, tl.float32)
    position = length - size + token
    begin, end = split * share, tl.minimum(split * share + share, length)
    summed, best, total = attend(
        query, position, summed, best, total, cache, table, kv_head, begin, end, S, KEYS, True
    )

    total = tl.maximum(total, 1e-30)  # an empty part
    if splits == 1:
        at = (start + token) * S.heads + head
        tl.store(out + at[:, None] * S.dim + d, summed / total[:, None], inside)
    else:
        at = (part * TOKENS + token) * S.heads + head
        tl.store(parts + at[:, None] * S.dim + d, summed / total[:, None], inside)
        tl.store(log_totals + at, best + tl.log2(total), is_real)


@triton.jit
def _merge_parts(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    head, span = tl.program_id(0), tl.program_id(1)
    shorts = tl.load(counts)
    splits = _splits(shorts, S)
    start, end = tl.load(starts + span), tl.load(starts + span + 1)
    pdl_wait()
    if (span >= shorts) | (splits == 1):
        return
    split, d = tl.arange(0, _MAX_SPLITS), tl.arange(0, S.padded_dim)
    inside = (split < splits)[:, None] & (d < S.dim)[None, :]
    for token in range(tl.program_id(2), end - start, tl.num_programs(2)):
        at = ((span * splits + split) * TOKENS + token) * S.heads + head
        log_total = tl.load(log_totals + at, split < splits, float("-inf"))
        values = tl.load(parts + at[:, None] * S.dim + d[None, :], inside, 0.0)
        weight = tl.exp2(log_total - tl.max(log_total))
        merged = tl.sum(values * weight[:, None], 0) / tl.sum(weight)
        tl.store(out + ((start + token) * S.heads + head) * S.dim + d, merged, d < S.dim)


def attend_shorts(
    out: Tensor, qkv: Tensor, cache: Tensor, batch: AttentionMetadata, shape: Shape
) -> None:
    """The kernels divide the work by the count on the device, so these grids are upper bounds."""
    spans, tokens, group = (
        batch.max_short_spans,
        batch.short_span_len,
        shape.heads // shape.kv_heads,
    )
    head_bytes = shape.padded_dim * qkv.element_size()
    most_queries = _MOST_QUERIES if head_bytes <= 256 else 16
    members = max(min(triton.next_power_of_2(group), most_queries // tokens), 16 // tokens)
    most_parts = min(_PROGRAMS_WANTED.value // shape.kv_heads, spans * _MAX_SPLITS.value)
    parts = out.new_empty(most_parts, tokens, shape.heads, shape.dim, dtype=torch.float32)
    log_totals = parts.new_empty(most_parts, tokens, shape.heads)
    _attend_part[shape.kv_heads * triton.cdiv(group, members), max(spans, most_parts)](
        out,
        parts,
        log_totals,
        qkv,
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        batch.rows,
        batch.query_start_loc,
        batch.seq_lens,
        batch.counts,
        shape,
        tokens,
        members,
        min(_TILE_BYTES // head_bytes, 128),
        num_warps=_FP8_WARPS if shape.is_fp8 else _WARPS,
        num_stages=_FP8_STAGES if shape.is_fp8 else _STAGES,
        launch_pdl=USE_PDL,
    )
    if split_spans := min(spans, most_parts // 2):
        _merge_parts[shape.heads, split_spans, min(tokens, _MERGERS)](
            out,
            parts,
            log_totals,
            batch.query_start_loc,
            batch.counts,
            shape,
            tokens,
            launch_pdl=USE_PDL,
        )
