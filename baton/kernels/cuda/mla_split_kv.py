"""How latent attention divides a token's keys into parts, and merges what those give."""

from typing import NamedTuple

import triton
import triton.language as tl

from baton.kernels.cuda.pdl import pdl_wait

MAX_SPLITS = tl.constexpr(64)
_MERGED_SPLITS = tl.constexpr(8)  # at a time


class Shape(NamedTuple):
    heads: int
    block: int
    rank: int
    rotary: int
    padded_rank: int
    padded_rotary: int
    scale: float  # includes log2(e), since the softmax uses exp2


@triton.jit
def _span_of(token: tl.tensor, starts: tl.tensor, end_span: tl.tensor) -> tl.tensor:
    """A binary search whose first guess is right in a decode step."""
    span, end_span = 0, tl.minimum(end_span, token + 1)
    middle = end_span - 1
    while span + 1 < end_span:
        is_before = tl.load(starts + middle) <= token
        span = tl.where(is_before, middle, span)
        end_span = tl.where(is_before, end_span, middle)
        middle = (span + end_span) // 2
    return span


@triton.jit
def keys_of(
    part: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    KEYS: tl.constexpr,  # in a tile
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row whose block table has them, and where they begin and end. There may be none."""
    token, split = (part // splits).to(tl.int32), (part % splits).to(tl.int32)
    span = _span_of(token, starts, tl.load(counts + 1))
    later = tl.load(starts + span + 1) - 1 - token  # negative for a padding token
    seen = tl.where(later < 0, 0, tl.load(lengths + span) - later)
    share = tl.cdiv(seen, splits * KEYS) * KEYS
    return tl.load(rows + span).to(tl.int64), split * share, tl.minimum(split * share + share, seen)


@triton.jit
def keys_at(
    first: tl.tensor, key: tl.tensor, end: tl.tensor, table: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Where keys `first + key` begin in the cache. From `end` on, somewhere in the last block."""
    index = tl.minimum(first + key, tl.maximum(end - 1, 0)).to(tl.uint32) // S.block
    offset = (first.to(tl.uint32) % S.block + key.to(tl.uint32)) % S.block
    return (tl.load(table + index).to(tl.int64) * S.block + offset) * (S.rank + S.rotary)


@triton.jit(do_not_specialize=["splits"])
def merge_latent(
    out: tl.tensor, parts: tl.tensor, log_totals: tl.tensor, splits: tl.tensor, S: tl.constexpr
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    row, r = token * splits * S.heads + head, tl.arange(0, S.padded_rank)
    pdl_wait()
    every = tl.arange(0, MAX_SPLITS)
    log_total = tl.load(log_totals + row + every * S.heads, every < splits, float("-inf"))
    best = tl.max(log_total)
    merged = tl.zeros(r.shape, tl.float32)
    for first in range(0, splits, _MERGED_SPLITS):
        split = first + tl.arange(0, _MERGED_SPLITS)[:, None]
        at, is_real = row + split * S.heads, split < splits
        weight = tl.exp2(tl.load(log_totals + at, is_real, float("-inf")) - best)
        values = tl.load(parts + at * S.rank + r[None, :], is_real & (r < S.rank)[None, :], 0.0)
        merged += tl.sum(values * weight, 0)
    merged /= tl.sum(tl.exp2(log_total - best))
    tl.store(out + (token * S.heads + head) * S.rank + r, merged, r < S.rank)
