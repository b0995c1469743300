"""The inner loop of decode and prefill attention: an online softmax over paged keys."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import fp8
from baton.kernels.kv_layout import block_size_of, is_fp8


class AttentionShape(NamedTuple):
    """The sizes that an attention kernel is compiled for, as one argument for a cheap launch."""

    heads: int
    kv_heads: int
    block: int
    head_stride: int  # the elements of one head in one block
    is_fp8: bool
    dim: int
    padded_dim: int
    scale: float  # includes log2(e), since the softmax uses exp2


def attention_shape(qkv: Tensor, cache: Tensor) -> AttentionShape:
    kv_heads, dim = cache.shape[1], qkv.shape[2]
    block = block_size_of(cache, dim)
    padded_dim = max(32 if is_fp8(cache) else 16, 1 << (dim - 1).bit_length())
    scale = math.log2(math.e) / math.sqrt(dim)
    heads = qkv.shape[1] - 2 * kv_heads
    return AttentionShape(
        heads, kv_heads, block, cache.stride(1), is_fp8(cache), dim, padded_dim, scale
    )


@triton.jit
def start_softmax(QUERIES: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns `acc`, `row_max` and `row_sum` for queries that have seen no key."""
    DIM: tl.constexpr = S.padded_dim
    # Far above a masked score, so that a part with only masked keys sums to zero.
    row_max = tl.full([QUERIES], -1e20, tl.float32)
    return tl.zeros([QUERIES, DIM], tl.float32), row_max, tl.zeros([QUERIES], tl.float32)


@triton.jit
def attend_to_keys(
    query: tl.tensor,  # [queries, padded_dim]
    position: tl.tensor,  # [queries]
    acc: tl.tensor,  # [queries, padded_dim]: the sum of probs * V so far
    row_max: tl.tensor,  # [queries]: the highest score so far
    row_sum: tl.tensor,  # [queries]: the sum of probs so far
    cache: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Updates the online softmax with the keys from `begin`, a multiple of KEYS, to `end`.

    Unless MASKED, the keys must be whole tiles that every query attends to.
    """
    loop: tl.constexpr = _attend_fp8 if S.is_fp8 else _attend_plain
    acc, row_max, row_sum = loop(
        query, position, acc, row_max, row_sum, cache, table, kv_head, begin, end, S, KEYS, MASKED
    )
    return acc, row_max, row_sum


@triton.jit
def _softmax_step(
    score: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's unnormalized probabilities, the factor on `acc`, and the new max and sum."""
    new_max = tl.maximum(row_max, tl.max(score, 1) * S.scale)
    probs = tl.exp2(score * S.scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    return probs, rescale[:, None], new_max, row_sum * rescale + tl.sum(probs, 1)


@triton.jit
def _attend_plain(
    query: tl.tensor,
    position: tl.tensor,
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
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
        key_index = tile * KEYS + tl.arange(0, KEYS)
        mask = key_index < end if MASKED else tl.full([KEYS], True, tl.int1)
        block = tl.load(table + key_index.to(tl.uint32) // S.block, mask, 0).to(tl.int64)
        row = (block * S.kv_heads + kv_head) * 2 * S.block + key_index.to(tl.uint32) % S.block
        keys = cache + row[:, None] * S.dim + d
        loaded = mask[:, None] & (d < S.dim)

        score = tl.dot(query, tl.trans(tl.load(keys, loaded, 0.0)), input_precision="ieee")
        if MASKED:
            score = tl.where(
                mask[None, :] & (key_index[None, :] <= position[:, None]), score, -1e30
            )
        probs, rescale, row_max, row_sum = _softmax_step(score, row_max, row_sum, S)
        values = tl.load(keys + S.block * S.dim, loaded, 0.0)
        acc = tl.dot(probs.to(values.dtype), values, acc * rescale, input_precision="ieee")
    return acc, row_max, row_sum


@triton.jit
def _attend_fp8(
    query: tl.tensor,
    position: tl.tensor,
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The loop for an FP8 cache.

    Scales are applied to the scores and probabilities, which are far fewer than the elements of K
    and V. Bytes are read in pairs, since shared memory transposes nothing smaller. So the even and
    the odd dimensions each have their own matmuls.
    """
    if query.dtype == tl.bfloat16:
        query = query.to(tl.float16)  # which is what the hardware turns e4m3 into
    even_query, odd_query = fp8.evens_and_odds(query)
    even_acc, odd_acc = fp8.evens_and_odds(acc * fp8.FP8_MAX)
    pair = tl.arange(0, S.padded_dim // 2)[None, :]
    pairs = cache.to(tl.pointer_type(tl.int16))
    for tile in range(begin // KEYS, tl.cdiv(end, KEYS) if begin < end else 0):
        key_index = tile * KEYS + tl.arange(0, KEYS)
        # Past the end it reads the last key again, which is cheaper than masking the loads.
        read = (tl.minimum(key_index, end - 1) if MASKED else key_index).to(tl.uint32)
        block, offset = tl.load(table + read // S.block).to(tl.int64), read % S.block
        head_start = pairs + (block * S.kv_heads + kv_head) * (S.head_stride // 2)
        keys = (head_start + offset * (S.dim // 2))[:, None] + pair
        key_scale, value_scale = fp8.load_scales(head_start + S.block * S.dim, offset)

        even, odd = fp8.load_pairs(keys, pair < S.dim // 2, query.dtype)
        score = tl.dot(even_query, tl.trans(even), input_precision="ieee")
        score = tl.dot(odd_query, tl.trans(odd), score, input_precision="ieee")
        score *= (key_scale * (1 / fp8.FP8_MAX))[None, :]
        if MASKED:
            score = tl.where(
                key_index[None, :] <= tl.minimum(position, end - 1)[:, None], score, -1e30
            )
        probs, rescale, row_max, row_sum = _softmax_step(score, row_max, row_sum, S)
        # The division by FP8_MAX comes after the loop, or small probabilities would underflow.
        probs = (probs * value_scale[None, :]).to(query.dtype)
        even, odd = fp8.load_pairs(keys + S.block * S.dim // 2, pair < S.dim // 2, query.dtype)
        even_acc = tl.dot(probs, even, even_acc * rescale, input_precision="ieee")
        odd_acc = tl.dot(probs, odd, odd_acc * rescale, input_precision="ieee")
    return tl.interleave(even_acc, odd_acc) * (1 / fp8.FP8_MAX), row_max, row_sum
