"""The inner loop that both attention kernels share: a running softmax over paged keys."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import fp8
from baton.kernels.kv_layout import block_size_of, is_fp8


class Shape(NamedTuple):
    """What an attention kernel is compiled for. One argument, so that it is cheap to launch."""

    heads: int
    kv_heads: int
    block: int
    piece: int  # elements, for a head in a block
    is_fp8: bool
    dim: int
    padded_dim: int
    scale: float  # includes log2(e), since the softmax uses exp2


def shape_of(qkv: Tensor, cache: Tensor) -> Shape:
    kv_heads, dim = cache.shape[1], qkv.shape[2]
    block = block_size_of(cache, dim)
    padded_dim = max(32 if is_fp8(cache) else 16, 1 << (dim - 1).bit_length())
    scale = math.log2(math.e) / math.sqrt(dim)
    heads = qkv.shape[1] - 2 * kv_heads
    return Shape(heads, kv_heads, block, cache.stride(1), is_fp8(cache), dim, padded_dim, scale)


@triton.jit
def attend(
    query: tl.tensor,  # [queries, padded_dim]
    position: tl.tensor,  # [queries]
    summed: tl.tensor,  # [queries, padded_dim]: the values so far, weighted
    best: tl.tensor,  # [queries]: the highest score so far
    total: tl.tensor,  # [queries]: the weights so far
    cache: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes in keys `begin`, a multiple of KEYS, to `end`.

    Unless MASKED, every query must see whole tiles of them.
    """
    loop: tl.constexpr = _attend_fp8 if S.is_fp8 else _attend_plain
    summed, best, total = loop(
        query, position, summed, best, total, cache, table, kv_head, begin, end, S, KEYS, MASKED
    )
    return summed, best, total


@triton.jit
def _weigh(
    score: tl.tensor, best: tl.tensor, total: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The weights of a tile's keys, the factor on those before, and the new best and total."""
    new_best = tl.maximum(best, tl.max(score, 1) * S.scale)
    weight = tl.exp2(score * S.scale - new_best[:, None])
    decay = tl.exp2(best - new_best)
    return weight, decay[:, None], new_best, total * decay + tl.sum(weight, 1)


@triton.jit
def _attend_plain(
    query: tl.tensor,
    position: tl.tensor,
    summed: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    d = tl.arange(0, S.padded_dim)[None, :]
    for tile in range(begin // KEYS, tl.cdiv(end, KEYS) if begin < end else 0):
        at = tile * KEYS + tl.arange(0, KEYS)
        inside = at < end if MASKED else tl.full([KEYS], True, tl.int1)
        block = tl.load(table + at.to(tl.uint32) // S.block, inside, 0).to(tl.int64)
        row = (block * S.kv_heads + kv_head) * 2 * S.block + at.to(tl.uint32) % S.block
        keys = cache + row[:, None] * S.dim + d
        loaded = inside[:, None] & (d < S.dim)

        score = tl.dot(query, tl.trans(tl.load(keys, loaded, 0.0)), input_precision="ieee")
        if MASKED:
            score = tl.where(inside[None, :] & (at[None, :] <= position[:, None]), score, -1e30)
        weight, decay, best, total = _weigh(score, best, total, S)
        values = tl.load(keys + S.block * S.dim, loaded, 0.0)
        summed = tl.dot(weight.to(values.dtype), values, summed * decay, input_precision="ieee")
    return summed, best, total


@triton.jit
def _attend_fp8(
    query: tl.tensor,
    position: tl.tensor,
    summed: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scales apply to scores and weights, which are far fewer than the keys' elements.

    Bytes are read in pairs, since shared memory transposes nothing smaller. So the even and the
    odd dimensions each have their own products.
    """
    if query.dtype == tl.bfloat16:
        query = query.to(tl.float16)  # which is what the hardware turns e4m3 into
    even_query, odd_query = fp8.evens_and_odds(query)
    even_sum, odd_sum = fp8.evens_and_odds(summed * fp8.FP8_MAX)
    pair = tl.arange(0, S.padded_dim // 2)[None, :]
    pairs = cache.to(tl.pointer_type(tl.int16))
    for tile in range(begin // KEYS, tl.cdiv(end, KEYS) if begin < end else 0):
        at = tile * KEYS + tl.arange(0, KEYS)
        # Past the end, the last key stands in: that is cheaper than masking the loads.
        read = (tl.minimum(at, end - 1) if MASKED else at).to(tl.uint32)
        block, offset = tl.load(table + read // S.block).to(tl.int64), read % S.block
        piece = pairs + (block * S.kv_heads + kv_head) * (S.piece // 2)
        keys = (piece + offset * (S.dim // 2))[:, None] + pair
        key_scale, value_scale = fp8.load_scales(piece + S.block * S.dim, offset)

        even, odd = fp8.load_pairs(keys, pair < S.dim // 2, query.dtype)
        score = tl.dot(even_query, tl.trans(even), input_precision="ieee")
        score = tl.dot(odd_query, tl.trans(odd), score, input_precision="ieee")
        score *= (key_scale * (1 / fp8.FP8_MAX))[None, :]
        if MASKED:
            score = tl.where(at[None, :] <= tl.minimum(position, end - 1)[:, None], score, -1e30)
        weight, decay, best, total = _weigh(score, best, total, S)
        # FP8_MAX waits until the end, or small weights would underflow.
        weight = (weight * value_scale[None, :]).to(query.dtype)
        even, odd = fp8.load_pairs(keys + S.block * S.dim // 2, pair < S.dim // 2, query.dtype)
        even_sum = tl.dot(weight, even, even_sum * decay, input_precision="ieee")
        odd_sum = tl.dot(weight, odd, odd_sum * decay, input_precision="ieee")
    return tl.interleave(even_sum, odd_sum) * (1 / fp8.FP8_MAX), best, total
