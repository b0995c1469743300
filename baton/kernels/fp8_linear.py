"""Matrix multiplication with FP8 weights, and the fused operations that quantize its input.

A GPU also quantizes 16-bit activations to e4m3, where possible in the kernel that produces them.
Activations stay unquantized on a CPU, in float32, and for a weight-only `Fp8Weight`.
"""

import torch
from torch import Tensor

from baton import _native
from baton.kernels import activation as unquantized
from baton.kernels import norm
from baton.kernels.buffers import buffer, optional_buffer
from baton.kernels.fp8_types import E4M3, FP8_MAX, MIN_SCALE, Activations, Fp8Activations, Fp8Weight
from baton.kernels.layer_options import SILU, GateActivation, Update
from baton.kernels.linear import linear, linear_reference
from baton.kernels.reference import upcast, uses_reference

# With more tokens, a CPU dequantizes the weight first. This must cover the batches of CPU graphs,
# which would otherwise keep every dequantized weight alive.
_MAX_NATIVE_TOKENS = 16


def has_fp8_kernels(x: Tensor) -> bool:
    """Returns whether `x` is an input for the GPU's FP8 kernels, which may quantize it."""
    return x.is_cuda and x.element_size() == 2


def fp8_linear(x: Activations, weight: Fp8Weight, bias: Tensor | None = None) -> Tensor:
    """Returns x @ weight.T + bias. [tokens, inputs], [outputs, inputs] -> [tokens, outputs]"""
    if uses_reference():
        return fp8_linear_reference(x, weight, bias)
    if isinstance(x, Fp8Activations) or has_fp8_kernels(x):
        from baton.kernels.cuda import fp8_linear as kernel

        return kernel.fp8_linear(x, weight, bias)
    if x.is_cuda or len(x) > _MAX_NATIVE_TOKENS:
        return linear(x, dequantize(weight, x.dtype), bias)
    out = x.new_empty(len(x), len(weight.data))
    _native.fp8_linear(buffer(out), buffer(x), *_buffers(weight), optional_buffer(bias))
    return out


def fp8_linear_reference(x: Activations, weight: Fp8Weight, bias: Tensor | None = None) -> Tensor:
    if isinstance(x, Tensor) and weight.quantize_activations and has_fp8_kernels(x):
        x = quantize_per_token_reference(x)
    values = upcast(x) if isinstance(x, Tensor) else x.data.float() * x.scales
    bias = None if bias is None else bias.to(values.dtype)
    return linear_reference(values, dequantize_reference(weight, values.dtype), bias).to(x.dtype)


def quantize_per_token_reference(x: Tensor) -> Fp8Activations:
    """Scales each token by the power of two that puts its largest magnitude in [224, 448)."""
    bound = (x.float().abs().amax(-1, keepdim=True) * (2 / FP8_MAX)).clamp(min=MIN_SCALE)
    scales = (bound.view(torch.int32) >> 23 << 23).view(torch.float32)  # clears the mantissa
    return Fp8Activations((x.float() / scales).to(E4M3), scales, x.dtype)


def dequantize(weight: Fp8Weight, dtype: torch.dtype) -> Tensor:
    """Returns the weight's values in `dtype`."""
    if weight.data.is_cuda or uses_reference():
        return dequantize_reference(weight, dtype)
    out = torch.empty_like(weight.data, dtype=dtype)
    _native.dequantize(buffer(out), *_buffers(weight))
    return out


def dequantize_reference(weight: Fp8Weight, dtype: torch.dtype) -> Tensor:
    data, scales, group_size, _ = weight
    element_scales = scales.mT.repeat_interleave(group_size, -1)[..., : data.shape[-1]]
    return (data.float() * element_scales).to(dtype)


# The next three produce the input of an `fp8_linear`, and on a GPU quantize it in the same kernel.
# Their reference is the unfused operation, after which `fp8_linear_reference` quantizes.


def add_rms_norm(
    residual: Tensor, update: Update | None, weight: Tensor, eps: float, offset: float = 0.0
) -> Activations:
    if uses_reference() or not has_fp8_kernels(residual):
        return norm.add_rms_norm(residual, update, weight, eps, offset)
    from baton.kernels.cuda import fp8_activations

    return fp8_activations.add_rms_norm(residual, update, weight, eps, offset)


def act_and_mul(gate_up: Tensor, activation: GateActivation = SILU) -> Activations:
    if uses_reference() or not has_fp8_kernels(gate_up):
        return unquantized.act_and_mul(gate_up, activation)
    from baton.kernels.cuda import fp8_activations

    return fp8_activations.quantize_per_token(gate_up, activation)


def gated_linear(
    x: Activations, weight: Fp8Weight, bias: Tensor | None, activation: GateActivation = SILU
) -> Activations:
    """[tokens, inputs], [2 * outputs, inputs] -> [tokens, outputs]"""
    has_row_scales = len(weight.scales) == 1
    if isinstance(x, Fp8Activations) and bias is None and has_row_scales and not uses_reference():
        from baton.kernels.cuda import fp8_activations
        from baton.kernels.cuda import gated_linear as fused

        if fused.should_fuse(x.data, weight.data):
            return fp8_activations.quantize_per_token(fused.fp8_gated_linear(x, weight, activation))
    return act_and_mul(fp8_linear(x, weight, bias), activation)


def _buffers(weight: Fp8Weight) -> tuple[object, object, int]:
    return buffer(weight.data.view(torch.uint8)), buffer(weight.scales), weight.group_size
