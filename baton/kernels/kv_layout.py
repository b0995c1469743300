"""How the tensor of a KV pool holds its keys and values.

A plain layer is [blocks, kv_heads, 2 (K and V), block_size, head_dim], in the model's dtype.
A latent layer is [blocks, 1, 1, block_size, head_dim].

An fp8 layer is [blocks, kv_heads, head_bytes], in uint8. A head's piece of a block is
[2, block_size, head_dim] in e4m3, then [block_size, 2] scales in bfloat16, then padding. A scale is
the largest magnitude in its key or value, and a byte stands for e4m3 * scale / FP8_MAX.
"""

import torch
from torch import Tensor

from baton.core.kv import SCALE_BYTES, KVLayout

FP8_MAX = 448.0
FP8_CAPABILITY = (8, 9)  # the first GPUs that convert e4m3


def view_as_kv_cache(data: Tensor, layout: KVLayout) -> Tensor:
    """Views a pool's bytes as [layers, blocks, kv_heads, ...]."""
    pieces = data.view(layout.layers, -1, layout.kv_heads, layout.head_bytes)
    if layout.is_fp8:
        return pieces
    plain = pieces.view(getattr(torch, layout.dtype))
    return plain.view(*pieces.shape[:3], -1, layout.block_size, layout.head_dim)


def is_fp8(cache: Tensor) -> bool:
    return cache.dtype is torch.uint8


def block_size_of(layer: Tensor, head_dim: int) -> int:
    """The padding is smaller than a token, so the division drops it."""
    return layer.shape[2] // (2 * (head_dim + SCALE_BYTES)) if is_fp8(layer) else layer.shape[3]
