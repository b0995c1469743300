"""The inner loop of decode and prefill attention: an online softmax over paged keys."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import fp8
from baton.kernels.kv_layout import block_size_of, is_fp8
from baton.kernels.metadata import AttentionOptions

_LOG2_E = tl.constexpr(math.log2(math.e))


class AttentionShape(NamedTuple):
    """What an attention kernel is compiled for, as one argument for a cheap launch."""

    heads: int
    kv_heads: int
    block: int
    block_stride: int  # the elements from one block to the next
    head_stride: int  # the elements of one head in one block
    is_fp8: bool
    dim: int
    padded_dim: int
    value_dim: int
    padded_value_dim: int
    window: int  # or 0
    tanh_scale: float  # with a soft cap, the factor on a product of Q and K before tanh; or 0
    scale: float  # the factor on that product, or on its tanh; it includes log2(e), for exp2
    looks_ahead: bool = False  # a query's `position` is then a pair: its own, and its last key's

    @property
    def largest_dim(self) -> int:
        return max(self.padded_dim, self.padded_value_dim)


def attention_shape(queries: Tensor, cache: Tensor, options: AttentionOptions) -> AttentionShape:
    (_, heads, dim), (scale, value_dim, window, softcap) = queries.shape, options
    padded_dim = max(32 if is_fp8(cache) else 16, 1 << (dim - 1).bit_length())
    # On Hopper, Triton 3.6 gave wrong results for a narrow tile of values beside wider keys.
    padded_value_dim = max(min(padded_dim, 128), 1 << (value_dim - 1).bit_length())
    return AttentionShape(
        heads,
        cache.shape[1],
        block_size_of(cache, (dim + value_dim) // 2),
        cache.stride(0),
        cache.stride(1),
        is_fp8(cache),
        dim,
        padded_dim,
        value_dim,
        padded_value_dim,
        window or 0,
        scale / softcap if softcap else 0.0,
        (softcap or scale) * _LOG2_E.value,
    )


@triton.jit
def soft_cap(score: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Applies a soft cap's tanh, if there is one. The hardware's own tanh has only 11 good bits."""
    if S.tanh_scale != 0:
        score = 1 - 2 / (tl.exp2(score * (2 * _LOG2_E * S.tanh_scale)) + 1)
    return score


@triton.jit
def mask_scores(
    score: tl.tensor, key: tl.tensor, position: tl.tensor, end: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Hides the keys that a query does not see, and those from `end` on."""
    if S.looks_ahead:
        own, last = position
    else:
        own, last = position, position
    is_seen = key[None, :] <= tl.minimum(last, end - 1)[:, None]
    if S.window:
        is_seen &= key[None, :] > (own - S.window)[:, None]
    return tl.where(is_seen, score, -1e30)


@triton.jit
def load_sinks(sinks: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns these heads' sinks in the units of `row_max`.

    A sink adds exp2(sink - row_max) to `row_sum`, once for each query: where its parts are merged,
    or at the end of its only part.
    """
    return tl.load(sinks + head, head < S.heads, 0.0).to(tl.float32) * _LOG2_E


@triton.jit
def start_softmax(QUERIES: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns `acc`, `row_max` and `row_sum` for queries that have seen no key."""
    DIM: tl.constexpr = S.padded_value_dim
    # Far above a masked score, so that a part with only masked keys sums to zero.
    row_max = tl.full([QUERIES], -1e20, tl.float32)
    return tl.zeros([QUERIES, DIM], tl.float32), row_max, tl.zeros([QUERIES], tl.float32)


@triton.jit
def attend_to_keys(
    query: tl.tensor,  # [queries, padded_dim]
    position: tl.tensor,  # [queries]
    acc: tl.tensor,  # [queries, padded_value_dim]: the sum of probs * V so far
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
    """Updates the online softmax with the keys from `begin` to `end`, and reads no others.

    Only with a window may `begin` be no multiple of KEYS. Unless MASKED, the keys must be whole
    tiles that every query attends to.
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
    d, value_d = tl.arange(0, S.padded_dim)[None, :], tl.arange(0, S.padded_value_dim)[None, :]
    shift = begin % KEYS if S.window else 0
    for tile in range(begin // KEYS, tl.cdiv(end - shift, KEYS) if begin < end else 0):
        key_index = tile * KEYS + shift + tl.arange(0, KEYS)
        mask = key_index < end if MASKED else tl.full([KEYS], True, tl.int1)
        block = tl.load(table + key_index.to(tl.uint32) // S.block, mask, 0).to(tl.int64)
        offset = key_index.to(tl.uint32) % S.block
        if S.value_dim == S.dim and S.block_stride % S.dim == 0:  # all are rows of one matrix
            row = block * (S.block_stride // S.dim) + kv_head * 2 * S.block + offset
            key_at = cache + row[:, None] * S.dim + d
            value_at = key_at + S.block * S.dim
        else:
            head_start = cache + (block * S.block_stride + kv_head * S.head_stride)
            key_at = (head_start + offset * S.dim)[:, None] + d
            value_at = (head_start + S.block * S.dim + offset * S.value_dim)[:, None] + value_d

        keys = tl.load(key_at, mask[:, None] & (d < S.dim), 0.0)
        score = soft_cap(tl.dot(query, tl.trans(keys), input_precision="ieee"), S)
        if MASKED:
            score = mask_scores(score, key_index, position, end, S)
        probs, rescale, row_max, row_sum = _softmax_step(score, row_max, row_sum, S)
        values = tl.load(value_at, mask[:, None] & (value_d < S.value_dim), 0.0)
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
    value_pair = tl.arange(0, S.padded_value_dim // 2)[None, :]
    pairs = cache.to(tl.pointer_type(tl.int16))
    shift = begin % KEYS if S.window else 0
    for tile in range(begin // KEYS, tl.cdiv(end - shift, KEYS) if begin < end else 0):
        key_index = tile * KEYS + shift + tl.arange(0, KEYS)
        # Past the end it reads the last key again, which is cheaper than masking the loads.
        read = (tl.minimum(key_index, end - 1) if MASKED else key_index).to(tl.uint32)
        block, offset = tl.load(table + read // S.block).to(tl.int64), read % S.block
        head_start = pairs + (block * (S.block_stride // 2) + kv_head * (S.head_stride // 2))
        keys = (head_start + offset * (S.dim // 2))[:, None] + pair
        if S.value_dim == S.dim:  # one address serves for both
            values = keys + S.block * S.dim // 2
        else:
            value_row = head_start + S.block * S.dim // 2 + offset * (S.value_dim // 2)
            values = value_row[:, None] + value_pair
        scales = head_start + S.block * (S.dim + S.value_dim) // 2
        key_scale, value_scale = fp8.load_scales(scales, offset)

        even, odd = fp8.load_pairs(keys, pair < S.dim // 2, query.dtype)
        score = tl.dot(even_query, tl.trans(even), input_precision="ieee")
        score = tl.dot(odd_query, tl.trans(odd), score, input_precision="ieee")
        score = soft_cap(score * (key_scale * (1 / fp8.FP8_MAX))[None, :], S)
        if MASKED:
            score = mask_scores(score, key_index, position, end, S)
        probs, rescale, row_max, row_sum = _softmax_step(score, row_max, row_sum, S)
        # The division by FP8_MAX comes after the loop, or small probabilities would underflow.
        probs = (probs * value_scale[None, :]).to(query.dtype)
        even, odd = fp8.load_pairs(values, value_pair < S.value_dim // 2, query.dtype)
        even_acc = tl.dot(probs, even, even_acc * rescale, input_precision="ieee")
        odd_acc = tl.dot(probs, odd, odd_acc * rescale, input_precision="ieee")
    return tl.interleave(even_acc, odd_acc) * (1 / fp8.FP8_MAX), row_max, row_sum
