"""The Triton kernel of `AttentionBackend.write_latent_kv`: norm, RoPE and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.metadata import AttentionMetadata


@triton.jit
def _rotate(
    target: tl.tensor,
    source: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    mask: tl.tensor,
    PAIR_STRIDE: tl.constexpr,
) -> None:
    x, y = tl.load(source, mask).to(tl.float32), tl.load(source + PAIR_STRIDE, mask).to(tl.float32)
    tl.store(target, x * cos - y * sin, mask)
    tl.store(target + PAIR_STRIDE, y * cos + x * sin, mask)


@triton.jit
def _rotate_and_store_latent(
    queries: tl.tensor,
    latent_kv: tl.tensor,
    norm_weight: tl.tensor,
    cos_sin: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    EPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    QUERY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    head, d = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    pair = 2 * d if INTERLEAVED else d  # the index of each pair's first element
    PAIR_STRIDE: tl.constexpr = 1 if INTERLEAVED else HALF
    cos_sin += tl.load(positions + token).to(tl.int64) * 2 * HALF + d
    cos, sin = tl.load(cos_sin, d < HALF), tl.load(cos_sin + HALF, d < HALF)
    queries += (token * HEADS + head + 1) * QUERY_DIM - 2 * HALF + pair
    _rotate(queries, queries, cos, sin, (head < HEADS) & (d < HALF), PAIR_STRIDE)

    latent_kv += token * (RANK + 2 * HALF)
    cache += slot * (RANK + 2 * HALF)
    _rotate(cache + RANK + pair, latent_kv + RANK + pair, cos, sin, d < HALF, PAIR_STRIDE)
    r = tl.arange(0, PADDED_RANK)
    latent = tl.load(latent_kv + r, r < RANK, 0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + EPS)
    tl.store(cache + r, latent * tl.load(norm_weight + r, r < RANK).to(tl.float32), r < RANK)


def rotate_and_store_latent(
    queries: Tensor,
    latent_kv: Tensor,
    norm_weight: Tensor,
    eps: float,
    cos_sin: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    interleaved: bool,
) -> None:
    tokens, heads, query_dim = queries.shape
    sizes = heads, len(norm_weight), cos_sin.shape[2]
    _rotate_and_store_latent[tokens,](
        queries,
        latent_kv,
        norm_weight,
        cos_sin,
        cache,
        batch.positions,
        batch.slot_mapping,
        eps,
        interleaved,
        query_dim,
        *sizes,
        *map(triton.next_power_of_2, sizes),
        launch_pdl=USE_PDL,
    )
