"""The Triton kernel of `AttentionBackend.write_kv`: QK-norm, RoPE and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import fp8
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.kv_layout import block_size_of, is_fp8
from baton.kernels.metadata import AttentionMetadata, QKNorm

_HEAD_TILE = 16


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,  # the elements of one head in one block
    FP8: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    d = tl.arange(0, PADDED_HALF)[None, :]
    mask = (head < HEADS + 2 * KV_HEADS) & (d < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    pair = 2 * d if INTERLEAVED else d  # the index of each pair's first element
    PAIR_STRIDE: tl.constexpr = 1 if INTERLEAVED else HALF

    qkv += (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + pair
    first = tl.load(qkv, mask, 0.0).to(tl.float32)
    second = tl.load(qkv + PAIR_STRIDE, mask, 0.0).to(tl.float32)
    x, y = first, second
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / (2 * HALF) + EPS)
        query_weight += pair
        key_weight += pair
        x *= scale * tl.where(
            is_query, tl.load(query_weight, d < HALF), tl.load(key_weight, d < HALF)
        )
        y *= scale * tl.where(
            is_query,
            tl.load(query_weight + PAIR_STRIDE, d < HALF),
            tl.load(key_weight + PAIR_STRIDE, d < HALF),
        )

    cos_sin += tl.load(positions + token).to(tl.int64) * 2 * HALF + d
    cos, sin = tl.load(cos_sin, d < HALF), tl.load(cos_sin + HALF, d < HALF)
    first = tl.where(is_value, first, x * cos - y * sin)
    second = tl.where(is_value, second, y * cos + x * sin)

    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    cache += (slot // BLOCK * KV_HEADS + (head - HEADS) % KV_HEADS) * HEAD_STRIDE
    row = cache + (is_value * BLOCK + slot % BLOCK) * 2 * HALF + pair
    is_cached = ~is_query & (head < HEADS + 2 * KV_HEADS)
    if FP8:
        magnitude = tl.where(mask, tl.maximum(tl.abs(first), tl.abs(second)), 0.0)
        scale = fp8.kv_scale(tl.max(magnitude, 1, keep_dims=True))
        scales = (cache + 4 * BLOCK * HALF).to(tl.pointer_type(tl.bfloat16))
        tl.store(scales + slot % BLOCK * 2 + is_value, scale, is_cached)
        first = tl.where(is_query, first, fp8.store_kv(row, first, scale, is_cached & mask))
        second = tl.where(
            is_query, second, fp8.store_kv(row + PAIR_STRIDE, second, scale, is_cached & mask)
        )
    else:
        tl.store(row, first, is_cached & mask)
        tl.store(row + PAIR_STRIDE, second, is_cached & mask)
        mask &= ~is_value
    tl.store(qkv, first, mask)
    tl.store(qkv + PAIR_STRIDE, second, mask)


def rotate_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    qk_norm: QKNorm | None,
    interleaved: bool = False,
) -> None:
    tokens, all_heads, dim = qkv.shape
    kv_heads = cache.shape[1]
    _rotate_and_store[tokens, triton.cdiv(all_heads, _HEAD_TILE)](
        qkv,
        cos_sin,
        cache,
        batch.positions,
        batch.slot_mapping,
        *(qk_norm or (None, None, 0.0)),
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        BLOCK=block_size_of(cache, dim),
        HEAD_STRIDE=cache.stride(1),
        FP8=is_fp8(cache),
        HALF=dim // 2,
        PADDED_HALF=triton.next_power_of_2(dim // 2),
        HEAD_TILE=_HEAD_TILE,
        INTERLEAVED=interleaved,
        launch_pdl=USE_PDL,
    )
