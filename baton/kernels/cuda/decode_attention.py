"""Attention for short spans, of one token or a few, which is bound by reading their KV.

A program reads one KV head, for a span's tokens and the query heads that share that head. When that
gives too few programs to fill the GPU, each sequence's keys are split among several programs, as in
Flash-Decoding. A second kernel merges the parts by their log-sum-exp (`lse`).

A span with a shared prefix starts from the results of `prefix_attention`, and reads only the rest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.online_softmax import AttentionShape, attend_to_keys, start_softmax
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.cuda.prefix_attention import merge_prefix_results, prefix_attention
from baton.kernels.metadata import AttentionMetadata

_TARGET_PROGRAMS = tl.constexpr(512)
_MAX_SPLITS = tl.constexpr(32)
_TILE_BYTES = 16 << 10
_WARPS, _STAGES = 4, 3
_FP8_WARPS, _FP8_STAGES = 2, 5  # a tile has half the bytes, so more have to be in flight
_MAX_QUERIES = 64  # in a program
_MERGE_PROGRAMS = 4  # that share the tokens of a span


@triton.jit
def _num_splits(short_spans: tl.tensor, S: tl.constexpr) -> tl.tensor:
    wanted = _TARGET_PROGRAMS // S.kv_heads // tl.maximum(short_spans, 1)
    return tl.minimum(tl.maximum(wanted, 1), _MAX_SPLITS)


@triton.jit(do_not_specialize=["table_width"])
def _decode_attention(
    out: tl.tensor,
    partial_out: tl.tensor,  # [spans * splits, TOKENS, heads, dim]; unused with one split
    lse: tl.tensor,
    qkv: tl.tensor,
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
    TOKENS: tl.constexpr,
    Q_HEADS: tl.constexpr,  # the query heads of one KV head that a program takes
    KEYS: tl.constexpr,
) -> None:
    kv_head, part = tl.program_id(0) % S.kv_heads, tl.program_id(1)
    short_spans = tl.load(counts)
    splits = _num_splits(short_spans, S)
    span, split = part // splits, part % splits
    length, start = (
        tl.load(lengths + span, span < short_spans, 0),
        tl.load(starts + span, span < short_spans, 0),
    )
    size = tl.load(starts + span + 1, span < short_spans, 0) - start
    table = block_tables + tl.load(rows + span, span < short_spans, 0).to(tl.int64) * table_width
    prefix_len = 0
    if prefix_spans is not None:
        prefix_len = tl.load(prefix_spans + 3 * span, span < short_spans, 0)
        first_slot = tl.load(prefix_spans + 3 * span + 1, span < short_spans, 0)
        slots = tl.load(prefix_spans + 3 * span + 2, (span < short_spans) & (split == 0), 0)
    keys_per_split = tl.cdiv(length - prefix_len, splits * KEYS) * KEYS
    pdl_wait()
    if span >= short_spans:
        return

    index, d = tl.arange(0, TOKENS * Q_HEADS), tl.arange(0, S.padded_dim)[None, :]
    token, head_in_group = (
        index // Q_HEADS,
        tl.program_id(0) // S.kv_heads * Q_HEADS + index % Q_HEADS,
    )
    head = kv_head * (S.heads // S.kv_heads) + head_in_group
    is_real = (token < size) & (head_in_group < S.heads // S.kv_heads)
    mask = is_real[:, None] & (d < S.dim)
    qkv += ((start + token) * (S.heads + 2 * S.kv_heads) + head)[:, None] * S.dim + d

    query = tl.load(qkv, mask, 0.0)
    if prefix_spans is None:
        acc, row_max, row_sum = start_softmax(TOKENS * Q_HEADS, S)
    else:
        acc, row_max, row_sum = merge_prefix_results(
            prefix_out, prefix_lse, first_slot + token * slots, slots, head, is_real, S
        )
    position, begin = length - size + token, prefix_len + split * keys_per_split
    end = tl.minimum(begin + keys_per_split, length)
    acc, row_max, row_sum = attend_to_keys(
        query, position, acc, row_max, row_sum, cache, table, kv_head, begin, end, S, KEYS, True
    )

    row_sum = tl.maximum(row_sum, 1e-30)  # an empty part
    if splits == 1:
        at = (start + token) * S.heads + head
        tl.store(out + at[:, None] * S.dim + d, acc / row_sum[:, None], mask)
    else:
        at = (part * TOKENS + token) * S.heads + head
        tl.store(partial_out + at[:, None] * S.dim + d, acc / row_sum[:, None], mask)
        tl.store(lse + at, row_max + tl.log2(row_sum), is_real)


@triton.jit
def _merge_decode_splits(
    out: tl.tensor,
    partial_out: tl.tensor,
    lse: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    head, span = tl.program_id(0), tl.program_id(1)
    short_spans = tl.load(counts)
    splits = _num_splits(short_spans, S)
    start, end = tl.load(starts + span), tl.load(starts + span + 1)
    pdl_wait()
    if (span >= short_spans) | (splits == 1):
        return
    split, d = tl.arange(0, _MAX_SPLITS), tl.arange(0, S.padded_dim)
    mask = (split < splits)[:, None] & (d < S.dim)[None, :]
    for token in range(tl.program_id(2), end - start, tl.num_programs(2)):
        at = ((span * splits + split) * TOKENS + token) * S.heads + head
        part_lse = tl.load(lse + at, split < splits, float("-inf"))
        values = tl.load(partial_out + at[:, None] * S.dim + d[None, :], mask, 0.0)
        weight = tl.exp2(part_lse - tl.max(part_lse))
        merged = tl.sum(values * weight[:, None], 0) / tl.sum(weight)
        tl.store(out + ((start + token) * S.heads + head) * S.dim + d, merged, d < S.dim)


def decode_attention(
    out: Tensor, qkv: Tensor, cache: Tensor, batch: AttentionMetadata, shape: AttentionShape
) -> None:
    """Fills `out` for the batch's short spans.

    The kernels read the number of spans on the device, so their grids are upper bounds.
    """
    spans, tokens, group = (
        batch.max_short_spans,
        batch.short_span_len,
        shape.heads // shape.kv_heads,
    )
    head_bytes = shape.padded_dim * qkv.element_size()
    max_queries = _MAX_QUERIES if head_bytes <= 256 else 16
    q_heads = max(min(triton.next_power_of_2(group), max_queries // tokens), 16 // tokens)
    max_parts = min(_TARGET_PROGRAMS.value // shape.kv_heads, spans * _MAX_SPLITS.value)
    partial_out = out.new_empty(max_parts, tokens, shape.heads, shape.dim, dtype=torch.float32)
    lse = partial_out.new_empty(max_parts, tokens, shape.heads)
    prefix = prefix_attention(qkv, cache, batch, shape) if batch.shared_prefixes else [None] * 3
    _decode_attention[shape.kv_heads * triton.cdiv(group, q_heads), max(spans, max_parts)](
        out,
        partial_out,
        lse,
        qkv,
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        batch.rows,
        batch.query_start_loc,
        batch.seq_lens,
        batch.counts,
        *prefix,
        shape,
        tokens,
        q_heads,
        min(_TILE_BYTES // head_bytes, 128),
        num_warps=_FP8_WARPS if shape.is_fp8 else _WARPS,
        num_stages=_FP8_STAGES if shape.is_fp8 else _STAGES,
        launch_pdl=USE_PDL,
    )
    if split_spans := min(spans, max_parts // 2):
        _merge_decode_splits[shape.heads, split_spans, min(tokens, _MERGE_PROGRAMS)](
            out,
            partial_out,
            lse,
            batch.query_start_loc,
            batch.counts,
            shape,
            tokens,
            launch_pdl=USE_PDL,
        )
