"""RMS norm, fused with the residual addition before it."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x, weight.shape, weight, eps)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Adds `update` to `residual` [tokens, hidden] in place, and returns the sum's norm."""
    if residual.is_cuda:
        from baton.kernels.cuda import norm

        return norm.add_rms_norm(residual, update, weight, eps)
    if update is not None:
        residual += update
    return rms_norm(residual, weight, eps)
