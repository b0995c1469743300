"""The kernels of `baton.kernels.latent_attention`.

The heads of one token are enough to fill a matrix product. So a program takes one token, and reads
each cached vector once: for up to 64 heads, as their key and as their value. When that gives too
few programs to fill the GPU, each token's keys are split among several, and a second kernel merges
their parts.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import PagedBatch
from baton.kernels.cuda.early_launch import LAUNCHES_EARLY, follow
from baton.kernels.cuda.prefetch import prefetch

_PROGRAMS_WANTED = 512
_MAX_SPLITS = tl.constexpr(64)
_MERGED_SPLITS = tl.constexpr(8)  # at a time


class _Shape(NamedTuple):
    heads: int
    block: int
    rank: int
    rotary: int
    padded_rank: int
    padded_rotary: int
    scale: float  # includes log2(e), since the softmax uses exp2


class _Tiling(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    programs: int  # that are wanted: with fewer, keys are split
    ahead: int = 0  # how many tiles before its turn each is asked into L2


def _tiling(queries: Tensor) -> _Tiling:
    if queries.element_size() > 2:
        return _Tiling(16, 16, 4, 1, _PROGRAMS_WANTED)
    if queries.shape[1] > 32 and _is_hopper(queries.device):
        # It has a multiprocessor to itself, with room for only the next tile. That one's loads
        # start late, so they had better find it in L2.
        return _Tiling(64, 64, 8, 3, _PROGRAMS_WANTED // 2, ahead=2)
    return _Tiling(16, 32, 4, 5, _PROGRAMS_WANTED)  # fits every card's 100 KB of shared memory


def _is_hopper(device: torch.device) -> bool:
    return device.type != "cpu" and torch.cuda.get_device_properties(device).major == 9


@triton.jit
def _keys_at(
    first: tl.tensor, key: tl.tensor, last: tl.tensor, table: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Where keys `first + key` begin in the cache. Past `last`, somewhere in its block."""
    index = tl.minimum(first + key, last).to(tl.uint32) // S.block
    offset = (first.to(tl.uint32) % S.block + key.to(tl.uint32)) % S.block
    return (tl.load(table + index).to(tl.int64) * S.block + offset) * (S.rank + S.rotary)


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


@triton.jit(do_not_specialize=["table_width", "splits"])
def _attend_latent(
    parts: tl.tensor,  # [tokens, splits, heads, rank]
    log_totals: tl.tensor,  # [tokens, splits, heads], if there is more than one split
    absorbed: tl.tensor,
    absorbed_token_stride: tl.tensor,
    absorbed_head_stride: tl.tensor,
    rotated: tl.tensor,
    rotated_token_stride: tl.tensor,
    rotated_head_stride: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    AHEAD: tl.constexpr,
    RUN: tl.constexpr,  # keys of a tile that are sure to be adjacent
) -> None:
    # Programs that read the same keys are neighbours, so all but one of them find those in L2.
    part = (tl.program_id(0) // tl.cdiv(S.heads, HEADS)).to(tl.int64)
    head = tl.program_id(0) % tl.cdiv(S.heads, HEADS) * HEADS + tl.arange(0, HEADS).to(tl.int64)
    token, split = part // splits, (part % splits).to(tl.int32)
    span = _span_of(token.to(tl.int32), starts, tl.load(counts + 1))
    later = tl.load(starts + span + 1) - 1 - token.to(tl.int32)  # negative for a padding token
    seen = tl.where(later < 0, 0, tl.load(lengths + span) - later)
    share = tl.cdiv(seen, splits * KEYS) * KEYS
    begin, end = split * share, tl.minimum(split * share + share, seen)
    last = tl.maximum(end - 1, 0)
    table = block_tables + tl.load(rows + span).to(tl.int64) * table_width
    follow()

    r, d = tl.arange(0, S.padded_rank)[None, :], tl.arange(0, S.padded_rotary)[None, :]
    is_head = (head < S.heads)[:, None]
    absorbed += token * absorbed_token_stride + head[:, None] * absorbed_head_stride
    rotated += token * rotated_token_stride + head[:, None] * rotated_head_stride
    query = tl.load(absorbed + r, is_head & (r < S.rank), 0.0)
    query_end = tl.load(rotated + d, is_head & (d < S.rotary), 0.0)

    summed = tl.zeros(query.shape, tl.float32)
    best, total = tl.full([HEADS], -1e30, tl.float32), tl.zeros([HEADS], tl.float32)
    # Even an empty part takes a tile: a way around the loop makes ptxas serialize its products.
    for tile in range(tl.maximum(tl.cdiv(end - begin, KEYS), 1)):
        first, key = begin + tile * KEYS, tl.arange(0, KEYS)
        keys, inside = cache + _keys_at(first, key, last, table, S)[:, None], key < end - first
        latent = tl.load(keys + r, inside[:, None] & (r < S.rank), 0.0)
        key_end = tl.load(keys + S.rank + d, inside[:, None] & (d < S.rotary), 0.0)
        if AHEAD:
            runs = _keys_at(first + AHEAD * KEYS, tl.arange(0, KEYS // RUN) * RUN, last, table, S)
        # Triton divides a product that feeds another among its warps by rows alone, so that with
        # 64 heads both warp groups would compute every score. The sum and the branch hide that.
        score = tl.dot(query_end, tl.trans(key_end), input_precision="ieee") * S.scale
        score += tl.dot(query, tl.trans(latent), input_precision="ieee") * S.scale
        if first + KEYS > end:
            score = tl.where(inside[None, :], score, -1e30)
        if AHEAD:
            prefetch(cache + runs, RUN * (S.rank + S.rotary) * latent.dtype.itemsize)

        new_best = tl.maximum(best, tl.max(score, 1))
        weight, decay = tl.exp2(score - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(weight, 1)
        summed *= decay[:, None]
        summed = tl.dot(weight.to(latent.dtype), latent, summed, input_precision="ieee")

    row = part * S.heads + head
    tl.store(parts + row[:, None] * S.rank + r, summed / total[:, None], is_head & (r < S.rank))
    if log_totals is not None:
        tl.store(log_totals + row, best + tl.log2(total), head < S.heads)


@triton.jit(do_not_specialize=["splits"])
def _merge_latent(
    out: tl.tensor, parts: tl.tensor, log_totals: tl.tensor, splits: tl.tensor, S: tl.constexpr
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    row, r = token * splits * S.heads + head, tl.arange(0, S.padded_rank)
    follow()
    every = tl.arange(0, _MAX_SPLITS)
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


def latent_attention(
    absorbed: Tensor, rotated: Tensor, cache: Tensor, batch: PagedBatch, scale: float, **tuned: int
) -> Tensor:
    """`tuned` replaces fields of the tiling."""
    (tokens, heads, rank), rotary = absorbed.shape, rotated.shape[2]
    padded = [max(16, triton.next_power_of_2(size)) for size in (rank, rotary)]
    shape = _Shape(heads, cache.shape[3], rank, rotary, padded[0], padded[1], scale / math.log(2))
    tiling = _tiling(absorbed)._replace(**tuned)
    programs = tokens * triton.cdiv(heads, tiling.heads)
    splits = min(max(tiling.programs // programs, 1), _MAX_SPLITS.value)
    out = absorbed.new_empty(tokens, heads, rank)
    parts, log_totals = out, None
    if splits > 1:
        parts = out.new_empty(tokens, splits, heads, rank)
        log_totals = out.new_empty(tokens, splits, heads, dtype=torch.float32)
    _attend_latent[programs * splits,](
        parts,
        log_totals,
        absorbed,
        *absorbed.stride()[:2],
        rotated,
        *rotated.stride()[:2],
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        batch.rows,
        batch.starts,
        batch.lengths,
        batch.counts,
        splits,
        shape,
        tiling.heads,
        tiling.keys,
        tiling.ahead,
        math.gcd(tiling.keys, shape.block),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=LAUNCHES_EARLY,
    )
    if splits > 1:
        _merge_latent[tokens, heads](
            out, parts, log_totals, splits, shape, num_warps=2, launch_pdl=LAUNCHES_EARLY
        )
    return out
