"""The product of a batch with a weight matrix."""

import torch
from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer, optional_buffer

# Up to here the time goes into reading the weights, which our loop does faster than torch's.
_FEW_TOKENS = 32 if _native.has_wide_vectors() else 4
_ANY_TOKENS_DTYPE = torch.bfloat16 if _native.has_fastest_bfloat16() else None


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """[tokens, inputs], [outputs, inputs] -> [tokens, outputs]"""
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    fits = inputs % _native.LINEAR_INPUT_MULTIPLE == outputs % _native.LINEAR_OUTPUT_MULTIPLE == 0
    if x.is_cuda or (tokens > _FEW_TOKENS and x.dtype is not _ANY_TOKENS_DTYPE) or not fits:
        if bias is None:
            return torch.mm(x, weight.T, out=out)
        return torch.addmm(bias, x, weight.T, out=out)
    out = x.new_empty(tokens, outputs) if out is None else out
    _native.linear(buffer(out), buffer(x), buffer(weight), optional_buffer(bias))
    return out
