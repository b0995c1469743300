"""The kernel of `baton.kernels.sampling`. It finds both cut-offs by bisection, and never sorts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.metadata import NO_TOKEN, SamplingMetadata

_INF = tl.constexpr(float("inf"))
_NO_TOKEN = tl.constexpr(NO_TOKEN)


@triton.jit
def _load(logits: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(logits + token, token < VOCAB, -_INF).to(tl.float32)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _gumbel(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits = _mix(token.to(tl.uint32) ^ tl.load(key).to(tl.uint32))
    bits = _mix(bits + tl.load(key + 1).to(tl.uint32))
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The winners are where u is tiny, and there 1 - u would round it away.
    return -tl.log(tl.where(u < 0.02, u * (1 + u * (0.5 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


@triton.jit
def _split(
    logits: tl.tensor,
    pivot: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the logits from `pivot` up, the lowest of them, and the highest of the rest.

    A logit weighs `exp((logit - best) * sharpness)`: with no sharpness, this counts them.
    """
    weight = tl.zeros([TILE], tl.float32)
    above, below = tl.full([TILE], _INF, tl.float32), tl.full([TILE], -_INF, tl.float32)
    for first in range(0, VOCAB, TILE):
        x = _load(logits, first + tl.arange(0, TILE), VOCAB)
        kept = (x >= pivot) & (x > -_INF)
        weight += tl.where(kept, tl.exp(tl.where(kept, x - best, 0.0) * sharpness), 0.0)
        above = tl.minimum(above, tl.where(kept, x, _INF))
        below = tl.maximum(below, tl.where(kept, -_INF, x))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _cutoff(
    logits: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    wanted: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest logit, from `low` up, that weighs `wanted` together with those above it."""
    high = best
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        weight, above, below = _split(logits, pivot, best, sharpness, VOCAB, TILE)
        low = tl.where(weight >= wanted, above, low)
        high = tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _argmax(
    logits: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    key: tl.tensor,  # None for the bare logits
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    top, top_token = tl.full([TILE], -_INF, tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, VOCAB, TILE):
        token = first + tl.arange(0, TILE)
        x = _load(logits, token, VOCAB)
        if key is not None:
            x = tl.where(x >= low, (x - best) * sharpness + _gumbel(token, key), -_INF)
        else:
            x = tl.where(x < _INF, x, _INF)  # NaN counts as infinity
        top_token = tl.where(x > top, token, top_token)
        top = tl.where(x > top, x, top)
    highest = tl.max(top)
    return highest, tl.min(tl.where(top == highest, top_token, VOCAB - 1))


@triton.jit
def _sample(
    out: tl.tensor,
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    top_ks: tl.tensor,
    keys: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    temperature = tl.load(temperatures + row)
    top_p, top_k = tl.load(top_ps + row), tl.load(top_ks + row)
    best, token = _argmax(logits, 0.0, 0.0, 0.0, None, VOCAB, TILE)
    is_finite = tl.abs(best) < _INF
    if is_finite & (temperature > 0):
        sharpness = 1 / temperature
        low = tl.full([], -_INF, tl.float32)
        if top_k > 0:
            _, low, _ = _split(logits, low, best, 0.0, VOCAB, TILE)
            low = _cutoff(logits, low, best, 0.0, top_k, VOCAB, TILE)
        if top_p < 1:
            total, low, _ = _split(logits, low, best, sharpness, VOCAB, TILE)
            low = _cutoff(logits, low, best, sharpness, top_p * total, VOCAB, TILE)
        best, token = _argmax(logits, low, best, sharpness, keys + 2 * row, VOCAB, TILE)
    tl.store(out + row, tl.where(is_finite, token, _NO_TOKEN))


def sample(logits: Tensor, params: SamplingMetadata) -> Tensor:
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    tile = min(8192, triton.next_power_of_2(vocab))
    warps = max(tile // 256, 1)
    _sample[rows,](out, logits, *params, vocab, tile, num_warps=warps)
    return out
