"""The Triton kernel of `baton.kernels.sampling`. It finds cut-offs by bisection, not sorting."""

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
def _hash32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _gumbel(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits = _hash32(token.to(tl.uint32) ^ tl.load(key).to(tl.uint32))
    bits = _hash32(bits + tl.load(key + 1).to(tl.uint32))
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The winners are where u is tiny, and there 1 - u would round it away.
    return -tl.log(tl.where(u < 0.02, u * (1 + u * (0.5 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


@triton.jit
def _partition(
    logits: tl.tensor,
    pivot: tl.tensor,
    max_logit: tl.tensor,
    inv_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the mass of the logits from `pivot` up, their minimum, and the others' maximum.

    A logit's mass is `exp((logit - max_logit) * inv_temperature)`, so 0 for that counts them.
    """
    mass = tl.zeros([TILE], tl.float32)
    above, below = tl.full([TILE], _INF, tl.float32), tl.full([TILE], -_INF, tl.float32)
    for first in range(0, VOCAB, TILE):
        x = _load(logits, first + tl.arange(0, TILE), VOCAB)
        kept = (x >= pivot) & (x > -_INF)
        mass += tl.where(kept, tl.exp(tl.where(kept, x - max_logit, 0.0) * inv_temperature), 0.0)
        above = tl.minimum(above, tl.where(kept, x, _INF))
        below = tl.maximum(below, tl.where(kept, -_INF, x))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _cutoff(
    logits: tl.tensor,
    low: tl.tensor,
    max_logit: tl.tensor,
    inv_temperature: tl.tensor,
    target_mass: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the highest logit from `low` up that has `target_mass` with those above it."""
    high = max_logit
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        mass, above, below = _partition(logits, pivot, max_logit, inv_temperature, VOCAB, TILE)
        low = tl.where(mass >= target_mass, above, low)
        high = tl.where(mass >= target_mass, high, below)
    return low


@triton.jit
def _argmax(
    logits: tl.tensor,
    low: tl.tensor,
    max_logit: tl.tensor,
    inv_temperature: tl.tensor,
    key: tl.tensor,  # None for the bare logits
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    top, top_token = tl.full([TILE], -_INF, tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, VOCAB, TILE):
        token = first + tl.arange(0, TILE)
        x = _load(logits, token, VOCAB)
        if key is not None:
            x = tl.where(x >= low, (x - max_logit) * inv_temperature + _gumbel(token, key), -_INF)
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
    max_logit, token = _argmax(logits, 0.0, 0.0, 0.0, None, VOCAB, TILE)
    is_finite = tl.abs(max_logit) < _INF
    if is_finite & (temperature > 0):
        inv_temperature = 1 / temperature
        low = tl.full([], -_INF, tl.float32)
        if top_k > 0:
            _, low, _ = _partition(logits, low, max_logit, 0.0, VOCAB, TILE)
            low = _cutoff(logits, low, max_logit, 0.0, top_k, VOCAB, TILE)
        if top_p < 1:
            total, low, _ = _partition(logits, low, max_logit, inv_temperature, VOCAB, TILE)
            low = _cutoff(logits, low, max_logit, inv_temperature, top_p * total, VOCAB, TILE)
        max_logit, token = _argmax(
            logits, low, max_logit, inv_temperature, keys + 2 * row, VOCAB, TILE
        )
    tl.store(out + row, tl.where(is_finite, token, _NO_TOKEN))


def sample(logits: Tensor, params: SamplingMetadata) -> Tensor:
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    tile = min(8192, triton.next_power_of_2(vocab))
    warps = max(tile // 256, 1)
    _sample[rows,](out, logits, *params, vocab, tile, num_warps=warps)
    return out
