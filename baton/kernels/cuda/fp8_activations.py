"""Quantizes activations to e4m3 per token: alone, or fused with an RMS norm or SwiGLU's gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import fp8
from baton.kernels.cuda.norm import add_rms_norm_kernel
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.fp8_types import E4M3, Fp8Activations


@triton.jit
def _quantize_per_token(
    out: tl.tensor,
    scales: tl.tensor,
    source: tl.tensor,  # [tokens, SIZE, or twice that if GATED]
    GATED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    source += tl.program_id(0).to(tl.int64) * (2 * SIZE if GATED else SIZE) + column
    pdl_wait()
    x = tl.load(source, column < SIZE, 0.0).to(tl.float32)
    if GATED:
        x *= tl.sigmoid(x) * tl.load(source + SIZE, column < SIZE, 0.0).to(tl.float32)
    fp8.store_quantized_token(out, scales, x, SIZE)


def quantize_per_token(x: Tensor, gated: bool = False) -> Fp8Activations:
    """Quantizes `x`, or if `gated` silu(gate) * up of its two halves."""
    return _launch(_quantize_per_token, x.shape[1] // 2 if gated else x.shape[1], x, gated)


def add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
) -> Fp8Activations:
    return _launch(add_rms_norm_kernel, residual.shape[1], residual, update, weight, eps)


def _launch(kernel: triton.JITFunction, size: int, x: Tensor, *others: object) -> Fp8Activations:
    data, scales = (
        x.new_empty(len(x), size, dtype=E4M3),
        x.new_empty(len(x), 1, dtype=torch.float32),
    )
    padded = triton.next_power_of_2(size)
    warps = min(max(padded // 512, 1), 16)
    kernel[len(x),](data, scales, x, *others, size, padded, num_warps=warps, launch_pdl=USE_PDL)
    return Fp8Activations(data, scales, x.dtype)
