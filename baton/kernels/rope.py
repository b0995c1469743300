"""Rotary position embedding, fused with the write of K and V into the pool."""

import torch
from torch import Tensor

from baton.kernels.batch import HeadNorm, PagedBatch
from baton.kernels.norm import rms_norm


def rotate_and_store(
    qkv: Tensor, cos_sin: Tensor, cache: Tensor, batch: PagedBatch, norm: HeadNorm | None = None
) -> None:
    """Rotates the queries and keys in place, and writes keys and values to their slots.

    qkv: [tokens, heads + 2 * kv_heads, head_dim]
    cos_sin: [positions, 2, head_dim / 2], float32
    cache: [blocks, kv_heads, 2, block_size, head_dim]
    """
    if qkv.is_cuda:
        from baton.kernels.cuda import rope

        rope.rotate_and_store(qkv, cos_sin, cache, batch, norm)
        return
    _, kv_heads, _, block_size, _ = cache.shape
    heads = qkv.shape[1] - 2 * kv_heads
    if norm:
        queries, keys = qkv[:, :heads], qkv[:, heads:-kv_heads]
        queries.copy_(rms_norm(queries, norm.query_weight, norm.eps))
        keys.copy_(rms_norm(keys, norm.key_weight, norm.eps))
    cos, sin = cos_sin.index_select(0, batch.positions).chunk(2, dim=1)
    first, second = qkv[:, :-kv_heads].chunk(2, dim=-1)
    rotated = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    qkv[:, :-kv_heads] = torch.cat(rotated, dim=-1)
    keys_values = qkv[:, heads:].unflatten(1, (2, kv_heads)).transpose(1, 2)
    cache[batch.slots // block_size, :, :, batch.slots % block_size] = keys_values
