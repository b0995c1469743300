"""The inner loop that both attention kernels share: a running softmax over paged keys."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Shape(NamedTuple):
    """What an attention kernel is compiled for. One argument, so that it is cheap to launch."""

    heads: int
    kv_heads: int
    block: int
    dim: int
    padded_dim: int
    scale: float  # includes log2(e), since the softmax uses exp2


def shape_of(qkv: Tensor, cache: Tensor) -> Shape:
    _, kv_heads, _, block, dim = cache.shape
    padded_dim = max(16, 1 << (dim - 1).bit_length())
    scale = math.log2(math.e) / math.sqrt(dim)
    heads = qkv.shape[1] - 2 * kv_heads
    return Shape(heads, kv_heads, block, dim, padded_dim, scale)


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
    """Takes in keys `begin` to `end`. Unless MASKED, every query must see whole tiles of them."""
    d = tl.arange(0, S.padded_dim)[None, :]
    for first in range(begin, end, KEYS):
        at = first + tl.arange(0, KEYS)
        inside = at < end if MASKED else tl.full([KEYS], True, tl.int1)
        block = tl.load(table + at // S.block, inside, 0).to(tl.int64)
        row = (block * S.kv_heads + kv_head) * 2 * S.block + at % S.block
        keys = cache + row[:, None] * S.dim + d
        loaded = inside[:, None] & (d < S.dim)

        score = tl.dot(query, tl.trans(tl.load(keys, loaded, 0.0)), input_precision="ieee")
        if MASKED:
            score = tl.where(inside[None, :] & (at[None, :] <= position[:, None]), score, -1e30)
        new_best = tl.maximum(best, tl.max(score, 1) * S.scale)
        weight = tl.exp2(score * S.scale - new_best[:, None])
        decay = tl.exp2(best - new_best)
        best = new_best
        total = total * decay + tl.sum(weight, 1)
        values = tl.load(keys + S.block * S.dim, loaded, 0.0)
        summed *= decay[:, None]
        summed = tl.dot(weight.to(values.dtype), values, summed, input_precision="ieee")
    return summed, best, total
