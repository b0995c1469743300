"""The Triton kernel of `baton.kernels.norm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import fp8
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait


@triton.jit
def add_rms_norm_kernel(
    out: tl.tensor,
    out_scales: tl.tensor,  # if `out` is e4m3
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    mask = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    scale = tl.load(weight + column, mask).to(tl.float32)
    pdl_wait()
    x = tl.load(residual + at, mask, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, mask, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, mask)
    x32 = x.to(tl.float32)
    normed = x32 * tl.rsqrt(tl.sum(x32 * x32) / SIZE + EPS) * scale
    if out_scales is None:
        tl.store(out + at, normed, mask)
    else:
        fp8.store_quantized_token(out, out_scales, tl.where(mask, normed, 0.0), SIZE)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, size = residual.shape
    out = torch.empty_like(residual)
    padded = triton.next_power_of_2(size)
    warps = min(max(padded // 512, 1), 16)
    arguments = residual, update, weight, eps, size, padded
    add_rms_norm_kernel[tokens,](out, None, *arguments, num_warps=warps, launch_pdl=USE_PDL)
    return out
