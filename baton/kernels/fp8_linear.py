"""The product of a batch with e4m3 weights, and the operations that make its inputs.

A GPU rounds 16-bit inputs to e4m3 too, where it can in the kernel that makes them. Inputs stay as
they are on a CPU, in float32, and for a matrix whose `rounds_inputs` is false.
"""

import torch
from torch import Tensor

from baton import _native
from baton.kernels import activation, norm
from baton.kernels.buffers import buffer, optional_buffer
from baton.kernels.fp8_types import Activations, Fp8Activations, Fp8Weight
from baton.kernels.linear import linear

# With more, it pays to expand the weights first. No fewer than a tape takes: it would keep them.
_FEW_TOKENS = 16


def rounds(x: Tensor) -> bool:
    """Whether `x` goes to the GPU's kernels, which round it if the matrix asks for that."""
    return x.is_cuda and x.element_size() == 2


def fp8_linear(x: Activations, weight: Fp8Weight, bias: Tensor | None = None) -> Tensor:
    """[tokens, inputs], [outputs, inputs] -> [tokens, outputs]"""
    if isinstance(x, Fp8Activations) or rounds(x):
        from baton.kernels.cuda import fp8_linear as kernel

        return kernel.fp8_linear(x, weight, bias)
    if x.is_cuda or len(x) > _FEW_TOKENS:
        return linear(x, dequantize(weight, x.dtype), bias)
    out = x.new_empty(len(x), len(weight.data))
    _native.fp8_linear(buffer(out), buffer(x), *_buffers(weight), optional_buffer(bias))
    return out


def gated_linear(x: Activations, weight: Fp8Weight, bias: Tensor | None) -> Activations:
    """The first half of a SwiGLU layer whose second half rounds its inputs.

    [tokens, inputs], [2 * outputs, inputs] -> [tokens, outputs]
    """
    if isinstance(x, Fp8Activations) and bias is None and len(weight.scales) == 1:
        from baton.kernels.cuda import fp8_activations
        from baton.kernels.cuda import gated_linear as fused

        if fused.should_fuse(x.data, weight.data):
            return fp8_activations.quantize_per_token(fused.fp8_gated_linear(x, weight))
    return silu_mul(fp8_linear(x, weight, bias))


def dequantize(weight: Fp8Weight, dtype: torch.dtype) -> Tensor:
    data, scales, width, _ = weight
    if data.is_cuda:
        factors = scales.mT.repeat_interleave(width, -1)[..., : data.shape[-1]]
        return (data.float() * factors).to(dtype)
    out = torch.empty_like(data, dtype=dtype)
    _native.dequantize(buffer(out), *_buffers(weight))
    return out


def add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
) -> Activations:
    if not rounds(residual):
        return norm.add_rms_norm(residual, update, weight, eps)
    from baton.kernels.cuda import fp8_activations

    return fp8_activations.add_rms_norm(residual, update, weight, eps)


def silu_mul(gate_up: Tensor) -> Activations:
    if not rounds(gate_up):
        return activation.silu_mul(gate_up)
    from baton.kernels.cuda import fp8_activations

    return fp8_activations.quantize_per_token(gate_up, gated=True)


def _buffers(weight: Fp8Weight) -> tuple[object, object, int]:
    return buffer(weight.data.view(torch.uint8)), buffer(weight.scales), weight.width
