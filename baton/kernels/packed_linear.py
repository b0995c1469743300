"""Matrix multiplication with packed weights. Activations are never quantized."""

import torch
from torch import Tensor

from baton.kernels import packed_cpu
from baton.kernels.activation import act_and_mul, act_and_mul_reference
from baton.kernels.layer_options import SILU, GateActivation
from baton.kernels.linear import linear, linear_reference
from baton.kernels.packed_types import PackedWeight
from baton.kernels.packed_weight import dequantize_reference
from baton.kernels.reference import upcast, uses_reference


def has_packed_kernels(x: Tensor) -> bool:
    """Returns whether the GPU's kernels take `x`. For float32, it dequantizes weights first."""
    return x.is_cuda and x.element_size() == 2


def packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Returns x @ weight.T + bias. [tokens, inputs], [outputs, inputs] -> [tokens, outputs]"""
    if uses_reference():
        return packed_linear_reference(x, weight, bias)
    if has_packed_kernels(x):
        from baton.kernels.cuda import packed_linear as kernel

        return kernel.packed_linear(x, weight, bias)
    if not weight.has_gpu_layout and packed_cpu.prefers_native(x):
        return packed_cpu.linear(x, weight, bias)
    return linear(x, dequantize(weight, x.dtype), bias)


def packed_linear_reference(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    values = upcast(x)
    bias = None if bias is None else bias.to(values.dtype)
    return linear_reference(values, dequantize_reference(weight, values.dtype), bias).to(x.dtype)


def packed_gated_linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None = None, activation: GateActivation = SILU
) -> Tensor:
    """Returns activation(gate) * up, where `weight` stacks the gate and up projections."""
    if uses_reference():
        return packed_gated_linear_reference(x, weight, bias, activation)
    if has_packed_kernels(x):
        from baton.kernels.cuda import packed_linear as kernel

        return kernel.packed_linear(x, weight, bias, activation)
    return act_and_mul(packed_linear(x, weight, bias), activation)


def packed_gated_linear_reference(
    x: Tensor, weight: PackedWeight, bias: Tensor | None = None, activation: GateActivation = SILU
) -> Tensor:
    return act_and_mul_reference(packed_linear_reference(x, weight, bias), activation)


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """Returns the values of a matrix [outputs, inputs], or of a stack of them."""
    if weight.codes.ndim > 2:
        experts = map(weight.of_expert, range(len(weight.codes)))
        return torch.stack([dequantize(expert, dtype) for expert in experts])
    if weight.has_gpu_layout or uses_reference():
        return dequantize_reference(weight, dtype)
    return packed_cpu.dequantize(weight, dtype)
