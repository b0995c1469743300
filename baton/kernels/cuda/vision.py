"""The Triton kernels of `baton.kernels.vision`. Neither is compiled again for a new image size."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_layer_norm(
    out: tl.tensor,
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    mask = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    x = tl.load(residual + at, mask, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, mask, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, mask)
    x32 = x.to(tl.float32)
    centered = tl.where(mask, x32 - tl.sum(x32) / SIZE, 0.0)
    normed = centered * tl.rsqrt(tl.sum(centered * centered) / SIZE + EPS)
    scale = tl.load(weight + column, mask).to(tl.float32)
    tl.store(out + at, normed * scale + tl.load(bias + column, mask).to(tl.float32), mask)


def add_layer_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    patches, size = residual.shape
    out, padded = torch.empty_like(residual), triton.next_power_of_2(size)
    warps = min(max(padded // 512, 1), 16)
    _add_layer_norm[patches,](
        out, residual, update, weight, bias, eps, size, padded, num_warps=warps
    )
    return out


@triton.jit
def _rotate_patches(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,  # of queries and keys together
    PADDED_HALF: tl.constexpr,
) -> None:
    patch = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    cos = tl.load(cos_sin + patch * 2 * HALF + pair, pair < HALF)
    sin = tl.load(cos_sin + patch * 2 * HALF + HALF + pair, pair < HALF)
    at = qkv + (patch * 3 * HEADS + head) * (2 * HALF) + pair
    mask = (head < 2 * HEADS) & (pair < HALF)
    first, second = tl.load(at, mask).to(tl.float32), tl.load(at + HALF, mask).to(tl.float32)
    tl.debug_barrier()  # in a small tile, several threads read the same element
    tl.store(at, first * cos - second * sin, mask)
    tl.store(at + HALF, second * cos + first * sin, mask)


def rotate_patches(qkv: Tensor, cos_sin: Tensor) -> None:
    patches, _, heads, dim = qkv.shape
    padded = triton.next_power_of_2(2 * heads), triton.next_power_of_2(dim // 2)
    _rotate_patches[patches,](qkv, cos_sin, heads, dim // 2, *padded)
