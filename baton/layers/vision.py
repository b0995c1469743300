"""The layers that vision towers share. They keep no KV, and every rank has all their weights."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from baton.kernels.activation import act_and_mul
from baton.kernels.fp8_types import Activations
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.vision import Segments as Segments  # towers with windows build these
from baton.kernels.vision import attend_in_segments as attend_in_segments
from baton.kernels.vision import linear_gelu_tanh, patch_linear, rotate_patches
from baton.layers.linear import Linear, MergedLinear
from baton.layers.norm import LayerNorm, RMSNorm
from baton.layers.parameter import empty_parameter


class VisionLinear(Linear):
    """A linear layer with a bias, which is never quantized and takes no adapter."""

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__(input_size, output_size, bias=True, quantizable=False)

    def forward(self, x: Activations, batch: AttentionMetadata | None = None) -> Tensor:
        assert isinstance(x, Tensor)
        return patch_linear(x, self.weight, self.bias)


Projection = Callable[[Linear, Tensor], Tensor]  # a linear layer, and then an activation


def gelu_tanh(layer: Linear, x: Tensor) -> Tensor:
    assert layer.bias is not None
    return linear_gelu_tanh(x, layer.weight, layer.bias)


def gelu(layer: Linear, x: Tensor) -> Tensor:
    return nn.functional.gelu(layer.forward(x))


def quick_gelu(layer: Linear, x: Tensor) -> Tensor:
    y = layer.forward(x)
    return y.mul_((1.702 * y).sigmoid_())


class PatchGrid(NamedTuple):
    """The patches of some frames of one size. Each square of `merge` by `merge` becomes a token.

    A tower takes them frame by frame and square by square, so a token's patches are adjacent.
    """

    frames: int
    rows: int
    columns: int
    merge: int

    def arrange(self, table: Tensor) -> Tensor:
        """Puts a value for each patch of a frame in the tower's order.

        [rows, columns, ...] -> [rows * columns, ...]
        """
        squares: Tensor = table.unflatten(1, (-1, self.merge)).unflatten(0, (-1, self.merge))
        return squares.transpose(1, 2).flatten(0, 3)

    def cos_sin(self, head_dim: int, theta: float, device: torch.device) -> Tensor:
        """Returns axial RoPE's table [patches, 2, head_dim / 2]: half by row and half by column."""
        half = head_dim // 2
        inv_freq = 1.0 / theta ** (torch.arange(0, half, 2.0, device=device) / half)
        angles = torch.arange(max(self.rows, self.columns), device=device).outer(inv_freq)
        axes = torch.broadcast_tensors(angles[: self.rows, None], angles[None, : self.columns])
        angles = self.arrange(torch.cat(axes, 2))
        return torch.stack((angles.cos(), angles.sin()), 1).repeat(self.frames, 1, 1)


class PatchProjection(nn.Module):
    """Embeds patches of one or several frames: a convolution with no overlap, as one matmul."""

    def __init__(self, hidden_size: int, patch_shape: tuple[int, ...], bias: bool) -> None:
        """`patch_shape` is as the checkpoint has it, with colours outermost and then frames."""
        super().__init__()
        self.weight = empty_parameter(hidden_size, *patch_shape)
        self.bias = empty_parameter(hidden_size) if bias else None

    def forward(self, pixels: Tensor, grid: PatchGrid) -> Tensor:
        """[grid.frames, frames in a patch, height, width, 3] -> [patches, hidden]"""
        squares = pixels.unflatten(3, (grid.columns // grid.merge, grid.merge, -1))
        squares = squares.unflatten(2, (grid.rows // grid.merge, grid.merge, -1))
        patches = squares.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).flatten(5).flatten(0, 4)
        return patch_linear(patches, self.weight.flatten(1), self.bias)


class VisionAttention(nn.Module):
    """Bidirectional attention among patches, with RoPE."""

    def __init__(self, hidden_size: int, heads: int) -> None:
        super().__init__()
        self.qkv = VisionLinear(hidden_size, 3 * hidden_size)
        self.proj = VisionLinear(hidden_size, hidden_size)
        self._heads = heads

    def forward(self, x: Tensor, cos_sin: Tensor, segments: Sequence[Segments]) -> Tensor:
        qkv = self.qkv.forward(x).view(len(x), 3, self._heads, -1)
        rotate_patches(qkv, cos_sin)
        return self.proj.forward(attend_in_segments(qkv, segments))


class VisionMLP(nn.Module):
    """Computes fc2(activation(fc1(x)))."""

    def __init__(self, sizes: tuple[int, int, int], activation: Projection) -> None:
        """`sizes` are those of the input, of the middle and of the output."""
        super().__init__()
        self.fc1 = VisionLinear(sizes[0], sizes[1])
        self.fc2 = VisionLinear(sizes[1], sizes[2])
        self._activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2.forward(self._activation(self.fc1, x))


class VisionGatedMLP(nn.Module):
    """SwiGLU with biases."""

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        sizes = dict.fromkeys(("gate_proj", "up_proj"), intermediate_size)
        self.gate_up_proj = MergedLinear(hidden_size, sizes, bias=True)
        self.down_proj = VisionLinear(intermediate_size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        gate_up = patch_linear(x, self.gate_up_proj.weight, self.gate_up_proj.bias)
        return self.down_proj.forward(act_and_mul(gate_up))


class _NormType(Protocol):
    def __call__(self, size: int, eps: float) -> LayerNorm | RMSNorm: ...


class VisionBlock(nn.Module):
    """One pre-norm transformer layer of a tower."""

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        mlp: VisionMLP | VisionGatedMLP,
        norm_type: _NormType = LayerNorm,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.norm1 = norm_type(hidden_size, eps)
        self.attn = VisionAttention(hidden_size, heads)
        self.norm2 = norm_type(hidden_size, eps)
        self.mlp = mlp

    def forward(
        self, residual: Tensor, update: Tensor | None, cos_sin: Tensor, segments: Sequence[Segments]
    ) -> Tensor:
        """Adds `update` and then attention to `residual` in place, and returns the next update."""
        attended = self.attn.forward(self.norm1.forward(residual, update), cos_sin, segments)
        return self.mlp.forward(self.norm2.forward(residual, attended))
