"""The first half of a SwiGLU layer: both projections and the gate."""

from torch import Tensor

from baton.kernels.activation import silu_mul
from baton.kernels.linear import linear


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[tokens, inputs], [2 * outputs, inputs] -> [tokens, outputs]"""
    if x.is_cuda and bias is None:
        from baton.kernels.cuda import gated_linear as fused

        if fused.should_fuse(x, weight):
            return fused.gated_linear(x, weight)
    return silu_mul(linear(x, weight, bias))
