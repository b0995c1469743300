"""Rotary position embedding for latent attention, fused with the write of its one key."""

import torch
from torch import Tensor

from baton.kernels.metadata import AttentionMetadata


def rotate_and_store_latent(
    queries: Tensor,
    keys: Tensor,
    norm_weight: Tensor,
    eps: float,
    cos_sin: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    interleaved: bool,
) -> None:
    """Rotates each query's end in place. Stores each key, its latent normed and its end rotated.

    queries: [tokens, heads, any + rotary_dim]
    keys: [tokens, rank + rotary_dim]
    norm_weight: [rank]
    cos_sin: [positions, 2, rotary_dim / 2], float32
    cache: one latent layer
    """
    if queries.is_cuda:
        from baton.kernels.cuda import mla_rope

        mla_rope.rotate_and_store_latent(
            queries, keys, norm_weight, eps, cos_sin, cache, batch, interleaved
        )
        return
    rank, angles = len(norm_weight), cos_sin[batch.positions]
    stored = keys.to(torch.float32, copy=True)
    stored[:, :rank] = torch.rms_norm(stored[:, :rank], [rank], norm_weight.float(), eps)
    _rotate(stored[:, None, rank:], angles, interleaved)
    _rotate(queries[:, :, rank - keys.shape[1] :], angles, interleaved)
    is_real = batch.slot_mapping >= 0
    cache.view(-1, keys.shape[1])[batch.slot_mapping[is_real]] = stored[is_real].to(cache.dtype)


def _rotate(heads: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    x, y = (heads[..., 0::2], heads[..., 1::2]) if interleaved else heads.chunk(2, -1)
    cos, sin = cos_sin.chunk(2, 1)
    x[:], y[:] = x * cos - y * sin, y * cos + x * sin
