"""Defines how the KV cache's tensor is laid out.

A plain layer is [blocks, kv_heads, 2 (K and V), block_size, head_dim], in the model's dtype.
A latent (MLA) layer is [blocks, 1, 1, block_size, head_dim].

An FP8 layer is [blocks, kv_heads, head_bytes], in uint8. One head of one block is
[2, block_size, head_dim] in e4m3, then [block_size, 2] scales in bfloat16, then padding. A scale is
the largest magnitude in its key or value, and an element's value is e4m3 * scale / FP8_MAX.

If values have another size than keys, `head_dim` here is the mean of the two. One head of one block
still holds all of its keys and then all of its values.
"""

import math

import torch
from torch import Tensor

from baton.core.kv import SCALE_BYTES, KVLayout

FP8_CAPABILITY = (8, 9)  # the lowest CUDA compute capability that converts e4m3


def view_as_kv_cache(data: Tensor, layout: KVLayout) -> Tensor:
    """Views the model's part of a pool's bytes as [layers, blocks, kv_heads, ...]."""
    shape = layout.layers, len(data) // layout.block_bytes, layout.kv_heads, layout.head_bytes
    by_head = data[: math.prod(shape)].view(shape)
    if layout.is_fp8:
        return by_head
    elements = by_head.view(getattr(torch, layout.dtype))
    return elements.view(*by_head.shape[:3], -1, layout.block_size, layout.head_dim)


def view_as_draft_kv_cache(data: Tensor, layout: KVLayout) -> Tensor | None:
    """Views the draft model's part of a pool likewise, if there is one."""
    if not layout.draft_layers:
        return None
    size_bytes = len(data) // layout.block_bytes * layout.draft.block_bytes
    return view_as_kv_cache(data[-size_bytes:], layout.draft)


def is_fp8(cache: Tensor) -> bool:
    return cache.dtype is torch.uint8


def block_size_of(layer: Tensor, head_dim: int) -> int:
    """Returns the number of tokens in a block of one layer's cache."""
    # In FP8 the padding is smaller than a token, so the division drops it.
    return layer.shape[2] // (2 * (head_dim + SCALE_BYTES)) if is_fp8(layer) else layer.shape[3]
