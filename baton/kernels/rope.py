"""Rotary position embedding, fused with the write of K and V into the pool."""

from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer, optional_buffer
from baton.kernels.metadata import AttentionMetadata, QKNorm


def rotate_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    norm: QKNorm | None = None,
    interleaved: bool = False,
) -> None:
    """Rotates the queries and keys in place, and writes keys and values to their slots.

    A pair is two neighbours if `interleaved`, and otherwise one element from each half of a head.
    What an fp8 cache rounds is rounded in `qkv` too, so attention may read either.

    qkv: [tokens, heads + 2 * kv_heads, head_dim]
    cos_sin: [positions, 2, head_dim / 2], float32
    cache: one layer, as `baton.kernels.kv_layout` lays it out
    """
    if qkv.is_cuda:
        from baton.kernels.cuda import rope

        rope.rotate_and_store(qkv, cos_sin, cache, batch, norm, interleaved)
        return
    query_weight, key_weight, eps = norm or (None, None, 0.0)
    _native.rotate_and_store(
        buffer(qkv),
        buffer(cos_sin),
        buffer(cache),
        buffer(batch.positions),
        buffer(batch.slot_mapping),
        optional_buffer(query_weight),
        optional_buffer(key_weight),
        eps,
        interleaved,
    )
