"""Layers that the families share. Their weights start empty: the loader fills them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from baton.kernels.gated_linear import gated_linear
from baton.kernels.linear import linear
from baton.kernels.norm import add_rms_norm


def empty(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape), requires_grad=False)


class Float32(nn.Module):
    """Its own weights stay in float32, whatever the model's dtype."""


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, size: int) -> None:
        super().__init__()
        self.weight = empty(vocab_size, size)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = empty(outputs, inputs)
        self.bias = empty(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class MergedLinear(Linear):
    """Several projections of one input as one product. A checkpoint stores them apart."""

    def __init__(self, inputs: int, parts: Mapping[str, int], bias: bool) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts = parts


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = empty(size)
        self.eps = eps

    def forward(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Adds `update` to `residual` in place, and returns the norm of the sum."""
        return add_rms_norm(residual, update, self.weight, self.eps)


class LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = empty(size)
        self.bias = empty(size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class SwiGLU(nn.Module):
    def __init__(self, size: int, inner_size: int, bias: bool) -> None:
        super().__init__()
        parts = {"gate_proj": inner_size, "up_proj": inner_size}
        self.gate_up_proj = MergedLinear(size, parts, bias)
        self.down_proj = Linear(inner_size, size, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up_proj
        return self.down_proj.forward(gated_linear(x, gate_up.weight, gate_up.bias))
