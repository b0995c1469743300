"""The Triton kernel of `AttentionBackend.write_kv`: QK-norm, RoPE and the cache write.

A program takes some of a token's query heads, or some of its key heads and their value heads. It
holds a head as pairs of elements, which are those that RoPE rotates together.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.core.units import ceil_div
from baton.kernels.cuda import fp8
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.kv_layout import block_size_of, is_fp8
from baton.kernels.metadata import QKV, AttentionMetadata, QKNorm

_MAX_HEAD_TILE = 16
_MAX_TILE_ELEMENTS = 2048


class _Shape(NamedTuple):
    """The sizes and options that the kernel is compiled for."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    head_tile: int  # the query heads of a program, or its key and value heads together
    query_tiles: int
    block: int
    block_stride: int  # the elements from one block to the next
    head_stride: int  # the elements of one head in one block
    is_fp8: bool
    rotated_pairs: int
    interleaved: bool
    eps: float
    weight_offset: float
    norms_values: bool


class _Pairs(NamedTuple):
    """The indices in a head of each pair's two elements, and which pairs are not padding."""

    first: tl.tensor
    second: tl.tensor
    exists: tl.tensor


@triton.constexpr_function
def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def _pairs(DIM: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr) -> _Pairs:
    pair = tl.arange(0, _padded(DIM // 2))[None, :]
    if INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    elif ROTATED == 0 or ROTATED == DIM // 2:
        first, second = pair, pair + DIM // 2
    else:  # the elements that are not rotated pair up among themselves
        first = pair + tl.where(pair < ROTATED, 0, ROTATED)
        second = pair + tl.where(pair < ROTATED, ROTATED, DIM // 2)
    return _Pairs(first, second, pair < DIM // 2)


@triton.jit
def _load(at: tl.tensor, pairs: _Pairs, is_real: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, second, exists = pairs
    x, y = tl.load(at + first, is_real & exists, 0.0), tl.load(at + second, is_real & exists, 0.0)
    return x.to(tl.float32), y.to(tl.float32)


@triton.jit
def _inverse_rms(x: tl.tensor, y: tl.tensor, DIM: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / DIM + S.eps)


@triton.jit
def _normalize_and_rotate(
    x: tl.tensor,
    y: tl.tensor,
    pairs: _Pairs,
    weight: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # What is loaded once for each head has the layout of `x`, with no pass through shared memory.
    each_head = tl.zeros(x.shape, tl.int32)
    if weight is not None:
        scale = _inverse_rms(x, y, S.dim, S)
        x_weight, y_weight = _load(weight + each_head, pairs, pairs.exists)
        x *= scale * (x_weight + S.weight_offset)
        y *= scale * (y_weight + S.weight_offset)
    if cos_sin is not None:
        pair = tl.arange(0, x.shape[1])[None, :] + each_head
        at = cos_sin + tl.load(positions + tl.program_id(0)).to(tl.int64) * 2 * S.rotated_pairs
        cos = tl.load(at + pair, pair < S.rotated_pairs, 1.0)
        sin = tl.load(at + S.rotated_pairs + pair, pair < S.rotated_pairs, 0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    return x, y


@triton.jit
def _store(
    at: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    pairs: _Pairs,
    is_real: tl.tensor,
    fp8_scales: tl.tensor,  # None unless `at` is in an FP8 cache
) -> None:
    first, second, exists = pairs
    if fp8_scales is not None:
        scale = fp8.kv_scale(tl.max(tl.maximum(tl.abs(x), tl.abs(y)), 1, keep_dims=True))
        tl.store(fp8_scales, scale, is_real)
        x, y = fp8.kv_bytes(x, scale), fp8.kv_bytes(y, scale)
    tl.store(at + first, x, is_real & exists)
    tl.store(at + second, y, is_real & exists)


@triton.jit
def _rotate_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_stride: tl.tensor,  # from one token to the next, as are the next two
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    S: tl.constexpr,
) -> None:
    pdl_wait()
    token, pairs = tl.program_id(0).to(tl.int64), _pairs(S.dim, S.rotated_pairs, S.interleaved)
    if tl.program_id(1) < S.query_tiles:
        QUERY_TILE: tl.constexpr = S.head_tile
        head = (tl.program_id(1) * QUERY_TILE + tl.arange(0, QUERY_TILE))[:, None]
        query = queries + token * query_stride + head * S.dim
        qx, qy = _load(query, pairs, head < S.heads)
        qx, qy = _normalize_and_rotate(qx, qy, pairs, query_weight, cos_sin, positions, S)
        _store(query, qx, qy, pairs, head < S.heads, None)
    elif keys is not None:
        KV_TILE: tl.constexpr = S.head_tile // 2
        kv_head = ((tl.program_id(1) - S.query_tiles) * KV_TILE + tl.arange(0, KV_TILE))[:, None]
        slot, is_real = tl.load(slots + token).to(tl.int64), kv_head < S.kv_heads
        value_pairs = _pairs(S.value_dim, 0, False)
        kx, ky = _load(keys + token * key_stride + kv_head * S.dim, pairs, is_real)
        vx, vy = _load(values + token * value_stride + kv_head * S.value_dim, value_pairs, is_real)
        kx, ky = _normalize_and_rotate(kx, ky, pairs, key_weight, cos_sin, positions, S)
        if S.norms_values:
            scale = _inverse_rms(vx, vy, S.value_dim, S)
            vx, vy = vx * scale, vy * scale

        start = cache + slot // S.block * S.block_stride + kv_head * S.head_stride
        offset, is_cached = slot % S.block, is_real & (tl.full(kv_head.shape, slot, tl.int64) >= 0)
        key, value = start + offset * S.dim, start + S.block * S.dim + offset * S.value_dim
        if S.is_fp8:
            scales = (start + S.block * (S.dim + S.value_dim)).to(tl.pointer_type(tl.bfloat16))
            _store(key, kx, ky, pairs, is_cached, scales + 2 * offset)
            _store(value, vx, vy, value_pairs, is_cached, scales + 2 * offset + 1)
        else:
            _store(key, kx, ky, pairs, is_cached, None)
            _store(value, vx, vy, value_pairs, is_cached, None)


def rotate_and_store(
    qkv: QKV,
    cache: Tensor,
    batch: AttentionMetadata,
    cos_sin: Tensor | None,
    interleaved: bool,
    qk_norm: QKNorm | None,
) -> None:
    tokens, heads, dim = qkv.queries.shape
    cos_sin, angle_rows = batch.rope_rows(cos_sin)
    kv_heads, value_dim = (0, dim) if qkv.values is None else qkv.values.shape[1:]
    query_weight, key_weight, eps, offset, norms_values = qk_norm or (None, None, 0.0, 0.0, False)
    largest_dim = 1 << (max(dim, value_dim) - 1).bit_length()
    head_tile = min(_MAX_TILE_ELEMENTS // largest_dim, _MAX_HEAD_TILE)
    query_tiles = ceil_div(heads, head_tile) if qk_norm or cos_sin is not None else 0
    shape = _Shape(
        heads,
        kv_heads,
        dim,
        value_dim,
        head_tile,
        query_tiles,
        block_size_of(cache, (dim + value_dim) // 2),
        cache.stride(0),
        cache.stride(1),
        is_fp8(cache),
        0 if cos_sin is None else cos_sin.shape[2],
        interleaved,
        eps,
        offset,
        norms_values,
    )
    _rotate_and_store[tokens, query_tiles + ceil_div(2 * kv_heads, head_tile)](
        *qkv,
        *(0 if each is None else each.stride(0) for each in qkv),
        cache,
        angle_rows,
        batch.slot_mapping,
        cos_sin,
        query_weight,
        key_weight,
        shape,
        launch_pdl=USE_PDL,
    )
