"""RMS norm, fused with the residual addition before it."""

import torch
from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer, optional_buffer


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Adds `update` to `residual` [tokens, hidden] in place, and returns the sum's norm."""
    if residual.is_cuda:
        from baton.kernels.cuda import norm

        return norm.add_rms_norm(residual, update, weight, eps)
    out = torch.empty_like(residual)
    _native.add_rms_norm(
        buffer(out), buffer(residual), optional_buffer(update), buffer(weight), eps
    )
    return out
