"""Matrix multiplication with unquantized weights, alone or fused with SwiGLU's activation."""

import torch
from torch import Tensor

from baton import _native
from baton.kernels.activation import silu_mul, silu_mul_reference
from baton.kernels.buffers import buffer, optional_buffer
from baton.kernels.reference import uses_reference

# Up to this many tokens a CPU is bound by reading the weights, which csrc/ does faster than torch.
_MAX_NATIVE_TOKENS = 32 if _native.has_wide_vectors() else 4
# The dtype in which csrc/ is faster for any number of tokens, if this processor has one.
_ALWAYS_NATIVE_DTYPE = torch.bfloat16 if _native.has_fastest_bfloat16() else None


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Returns x @ weight.T + bias. [tokens, inputs], [outputs, inputs] -> [tokens, outputs]"""
    if x.is_cuda or uses_reference() or not _prefers_native(x, weight):
        return linear_reference(x, weight, bias, out)  # on a GPU, this is cuBLAS
    out = x.new_empty(x.shape[0], weight.shape[0]) if out is None else out
    _native.linear(buffer(out), buffer(x), buffer(weight), optional_buffer(bias))
    return out


def linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns silu(gate) * up, where `weight` stacks the gate and up projections.

    [tokens, inputs], [2 * outputs, inputs] -> [tokens, outputs]
    """
    if uses_reference():
        return gated_linear_reference(x, weight, bias)
    if x.is_cuda and bias is None:
        from baton.kernels.cuda import gated_linear as fused

        if fused.should_fuse(x, weight):
            return fused.gated_linear(x, weight)
    return silu_mul(linear(x, weight, bias))


def gated_linear_reference(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return silu_mul_reference(linear_reference(x, weight, bias))


def _prefers_native(x: Tensor, weight: Tensor) -> bool:
    outputs, inputs = weight.shape
    if inputs % _native.LINEAR_INPUT_MULTIPLE or outputs % _native.LINEAR_OUTPUT_MULTIPLE:
        return False
    return x.shape[0] <= _MAX_NATIVE_TOKENS or x.dtype is _ALWAYS_NATIVE_DTYPE
