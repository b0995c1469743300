"""Quantizes activations to e4m3 per token: alone, or fused with an RMS norm or a gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import fp8
from baton.kernels.cuda.activation import apply_gate
from baton.kernels.cuda.norm import add_rms_norm_kernel
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.fp8_types import E4M3, Fp8Activations
from baton.kernels.layer_options import GateActivation, Update
from baton.kernels.norm import update_operands


@triton.jit
def _quantize_per_token(
    out: tl.tensor,
    scales: tl.tensor,
    source: tl.tensor,  # [tokens, SIZE, or twice that with an activation]
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    GATED: tl.constexpr = ACTIVATION is not None
    column = tl.arange(0, PADDED)
    source += tl.program_id(0).to(tl.int64) * (2 * SIZE if GATED else SIZE) + column
    pdl_wait()
    x = tl.load(source, column < SIZE, 0.0).to(tl.float32)
    if GATED:
        x = apply_gate(x, tl.load(source + SIZE, column < SIZE, 0.0).to(tl.float32), ACTIVATION)
    fp8.store_quantized_token(out, scales, x, SIZE)


def quantize_per_token(x: Tensor, activation: GateActivation | None = None) -> Fp8Activations:
    """Quantizes `x`, or else activation(gate) * up of its two halves."""
    return _launch(
        _quantize_per_token, x.shape[1] // 2 if activation else x.shape[1], x, activation
    )


def add_rms_norm(
    residual: Tensor, update: Update | None, weight: Tensor, eps: float, offset: float = 0.0
) -> Fp8Activations:
    operands = *update_operands(update), weight, eps, offset
    return _launch(add_rms_norm_kernel, residual.shape[1], residual, *operands)


def _launch(kernel: triton.JITFunction, size: int, x: Tensor, *others: object) -> Fp8Activations:
    data, scales = (
        x.new_empty(len(x), size, dtype=E4M3),
        x.new_empty(len(x), 1, dtype=torch.float32),
    )
    padded = triton.next_power_of_2(size)
    warps = min(max(padded // 512, 1), 16)
    kernel[len(x),](data, scales, x, *others, size, padded, num_warps=warps, launch_pdl=USE_PDL)
    return Fp8Activations(data, scales, x.dtype)
