"""The Triton kernel of `baton.kernels.norm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import fp8
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.layer_options import Update
from baton.kernels.norm import update_operands


@triton.jit
def add_rms_norm_kernel(
    out: tl.tensor,
    out_scales: tl.tensor,  # if `out` is e4m3
    residual: tl.tensor,
    update: tl.tensor,
    update_weight: tl.tensor,
    MULTIPLIER: tl.constexpr,
    sum_scale: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    mask = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    scale = tl.load(weight + column, mask).to(tl.float32)
    if OFFSET != 0:
        scale += OFFSET
    if update_weight is not None:
        update_scale = tl.load(update_weight + column, mask, 0.0).to(tl.float32) + OFFSET
    pdl_wait()
    x = tl.load(residual + at, mask, 0.0)
    if update is not None:
        added = tl.load(update + at, mask, 0.0).to(tl.float32)
        if update_weight is not None:
            added *= tl.rsqrt(tl.sum(added * added) / SIZE + EPS) * update_scale
        if MULTIPLIER != 1:
            added *= MULTIPLIER
        total = x.to(tl.float32) + added
        if sum_scale is not None:
            total *= tl.load(sum_scale).to(tl.float32)
        x = total.to(x.dtype)
        tl.store(residual + at, x, mask)
    x32 = x.to(tl.float32)
    normed = x32 * tl.rsqrt(tl.sum(x32 * x32) / SIZE + EPS) * scale
    if out_scales is None:
        tl.store(out + at, normed, mask)
    else:
        fp8.store_quantized_token(out, out_scales, tl.where(mask, normed, 0.0), SIZE)


def add_rms_norm(
    residual: Tensor, update: Update | None, weight: Tensor, eps: float, offset: float = 0.0
) -> Tensor:
    tokens, size = residual.shape
    out = torch.empty_like(residual)
    padded = triton.next_power_of_2(size)
    warps = min(max(padded // 512, 1), 16)
    arguments = residual, *update_operands(update), weight, eps, offset, size, padded
    add_rms_norm_kernel[tokens,](out, None, *arguments, num_warps=warps, launch_pdl=USE_PDL)
    return out
