"""RMS norm, fused with the residual addition before it."""

import torch
from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer, optional_buffer
from baton.kernels.reference import upcast, uses_reference


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Adds `update` to `residual` [tokens, hidden] in place, and returns the norm of the sum."""
    if uses_reference():
        return add_rms_norm_reference(residual, update, weight, eps)
    if residual.is_cuda:
        from baton.kernels.cuda import norm

        return norm.add_rms_norm(residual, update, weight, eps)
    out = torch.empty_like(residual)
    _native.add_rms_norm(
        buffer(out), buffer(residual), optional_buffer(update), buffer(weight), eps
    )
    return out


def add_rms_norm_reference(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
) -> Tensor:
    if update is not None:
        residual += update
    return torch.rms_norm(upcast(residual), weight.shape, upcast(weight), eps).to(residual.dtype)
