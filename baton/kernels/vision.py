"""The operations of a vision tower's layers. The CPU runs their torch references."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

from baton.kernels.linear import linear, linear_reference
from baton.kernels.reference import upcast, uses_reference

# cuDNN's is left out. It builds a kernel for each new length, and images come in any size.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Segments(NamedTuple):
    """Consecutive runs of patches, all of one length. A patch attends only within its own."""

    number: int
    length: int


def add_layer_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    """Adds `update` to `residual` [patches, hidden] in place, and returns the norm of the sum."""
    if residual.is_cuda and not uses_reference():
        from baton.kernels.cuda import vision

        return vision.add_layer_norm(residual, update, weight, bias, eps)
    return add_layer_norm_reference(residual, update, weight, bias, eps)


def add_layer_norm_reference(
    residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    if update is not None:
        residual += update
    return layer_norm(residual, weight.shape, weight, bias, eps)


def patch_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `linear`. A GPU uses cuBLAS even for few rows, so that no size compiles a kernel."""
    return (linear_reference if x.is_cuda else linear)(x, weight, bias)


def linear_gelu_tanh(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns gelu(x @ weight.T + bias), with the tanh approximation."""
    if x.is_cuda and not uses_reference():  # cuBLAS applies it before it writes the product
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
    return gelu(patch_linear(x, weight, bias), approximate="tanh")


def rotate_patches(qkv: Tensor, cos_sin: Tensor) -> None:
    """Applies RoPE to the queries and keys in place. A pair has one element from each half.

    qkv: [patches, 3, heads, dim], contiguous
    cos_sin: [patches, 2, dim / 2] float32, contiguous
    """
    if qkv.is_cuda and not uses_reference():
        from baton.kernels.cuda import vision

        vision.rotate_patches(qkv, cos_sin)
    else:
        rotate_patches_reference(qkv, cos_sin)


def rotate_patches_reference(qkv: Tensor, cos_sin: Tensor) -> None:
    first, second = upcast(qkv[:, :2]).chunk(2, -1)
    cos, sin = cos_sin[:, None, None].unbind(3)
    qkv[:, :2] = torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def attend_in_segments(qkv: Tensor, segments: Sequence[Segments]) -> Tensor:
    """Computes bidirectional attention. [patches, 3, heads, dim] -> [patches, heads * dim]"""
    outputs = []
    parts = qkv.split_with_sizes([number * length for number, length in segments])
    with sdpa_kernel(_ATTENTION_BACKENDS):
        for part, shape in zip(parts, segments, strict=True):
            queries, keys, values = part.unflatten(0, shape).permute(2, 0, 3, 1, 4)
            attended = scaled_dot_product_attention(queries, keys, values)
            outputs.append(attended.transpose(1, 2).reshape(len(part), -1))
    return torch.cat(outputs) if outputs[1:] else outputs[0]
