"""The attention back end in plain torch, which is the reference for the others."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton.core.kv import SCALE_BYTES
from baton.core.units import ceil_div
from baton.kernels.attention.backend import AttentionBackend
from baton.kernels.fp8_types import E4M3, FP8_MAX, MIN_SCALE
from baton.kernels.kv_layout import block_size_of, is_fp8
from baton.kernels.metadata import AttentionMetadata, QKNorm
from baton.kernels.reference import upcast

_MAX_SCORES = 1 << 24  # that are in memory at once


class TorchBackend(AttentionBackend):
    """Gathers each sequence's blocks, and computes attention as the formula has it."""

    def write_kv(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        cache: Tensor,
        batch: AttentionMetadata,
        qk_norm: QKNorm | None,
        interleaved: bool,
    ) -> None:
        kv_heads, head_dim = cache.shape[1], qkv.shape[2]
        queries, kv = qkv.split([qkv.shape[1] - 2 * kv_heads, 2 * kv_heads], 1)
        query_weight, key_weight, eps = qk_norm or (None, None, 0.0)
        for heads, weight in ((queries, query_weight), (kv[:, :kv_heads], key_weight)):
            x = upcast(heads)
            if weight is not None:
                x = torch.rms_norm(x, [head_dim], weight.to(x.dtype), eps)
            heads.copy_(_apply_rope(x, cos_sin[batch.positions], interleaved))

        is_real, block_size = batch.slot_mapping >= 0, block_size_of(cache, head_dim)
        slots = batch.slot_mapping[is_real]
        blocks, offsets = slots // block_size, slots % block_size
        kv = kv.unflatten(1, (2, kv_heads)).transpose(1, 2)  # [tokens, kv_heads, 2, head_dim]
        if not is_fp8(cache):
            cache[blocks, :, :, offsets] = kv[is_real].to(cache.dtype)
            return
        data, scales = _quantize(kv)
        cached_data, cached_scales = _split_fp8(cache, head_dim)
        cached_data[blocks, :, :, offsets] = data[is_real].view(torch.uint8)
        cached_scales[blocks, :, :, offsets] = scales[is_real]
        kv.copy_(_dequantize(data, scales))

    def attend(self, qkv: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        kv_heads, head_dim = cache.shape[1], qkv.shape[2]
        heads = qkv.shape[1] - 2 * kv_heads
        queries = upcast(qkv[:, :heads]).unflatten(1, (kv_heads, -1)) * head_dim**-0.5
        out = qkv.new_zeros(len(qkv), heads, head_dim)
        for tokens, seq_len, blocks in _spans(batch, block_size_of(cache, head_dim)):
            kv = cache[blocks]
            if is_fp8(cache):
                data, scales = _split_fp8(kv, head_dim)
                kv = _dequantize(data.view(E4M3), scales)
            keys, values = kv.permute(2, 0, 3, 1, 4).flatten(1, 2)[:, :seq_len].to(queries.dtype)
            for rows, is_future in _causal_masks(tokens, seq_len, heads, qkv.device):
                scores = torch.einsum("qhgd,khd->qhgk", queries[rows], keys)
                probs = scores.masked_fill_(is_future[:, None, None], -torch.inf).softmax(3)
                out[rows] = torch.einsum("qhgk,khd->qhgd", probs, values).flatten(1, 2)
        return out

    def write_latent_kv(
        self,
        queries: Tensor,
        latent_kv: Tensor,
        norm_weight: Tensor,
        eps: float,
        cos_sin: Tensor,
        cache: Tensor,
        batch: AttentionMetadata,
        interleaved: bool,
    ) -> None:
        rank, cos_sin = len(norm_weight), cos_sin[batch.positions]
        latent, k_rope = upcast(latent_kv).tensor_split([rank], 1)
        q_rope = queries[:, :, -k_rope.shape[1] :]
        q_rope.copy_(_apply_rope(q_rope, cos_sin, interleaved))
        latent = torch.rms_norm(latent, [rank], norm_weight.to(latent.dtype), eps)
        entries = torch.cat([latent, _apply_rope(k_rope[:, None], cos_sin, interleaved)[:, 0]], 1)
        is_real = batch.slot_mapping >= 0
        cache.flatten(0, 3)[batch.slot_mapping[is_real]] = entries[is_real].to(cache.dtype)

    def attend_latent(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        batch: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        _, heads, rank = q_latent.shape
        queries = upcast(torch.cat([q_latent, q_rope], 2)) * scale
        out = q_latent.new_zeros(q_latent.shape)
        for tokens, seq_len, blocks in _spans(batch, cache.shape[3]):
            keys = cache[blocks].flatten(0, 3)[:seq_len].to(queries.dtype)
            for rows, is_future in _causal_masks(tokens, seq_len, heads, cache.device):
                scores = (queries[rows] @ keys.T).masked_fill_(is_future[:, None], -torch.inf)
                out[rows] = scores.softmax(2) @ keys[:, :rank]
        return out


def _apply_rope(heads: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """heads: [tokens, heads, rotary_dim]; cos_sin: [tokens, 2, rotary_dim / 2]"""
    x, y = (heads[..., 0::2], heads[..., 1::2]) if interleaved else heads.chunk(2, -1)
    cos, sin = cos_sin.chunk(2, 1)
    rotated = x * cos - y * sin, y * cos + x * sin
    return torch.stack(rotated, -1).flatten(-2) if interleaved else torch.cat(rotated, -1)


def _spans(batch: AttentionMetadata, block_size: int) -> Iterator[tuple[range, int, Tensor]]:
    """Yields each span's tokens in the batch, its sequence's length and that sequence's blocks."""
    starts, seq_lens = batch.query_start_loc.tolist(), batch.seq_lens.tolist()
    for span in range(int(batch.counts[1])):
        blocks = batch.block_tables[batch.rows[span], : ceil_div(seq_lens[span], block_size)]
        yield range(starts[span], starts[span + 1]), seq_lens[span], blocks


def _causal_masks(
    tokens: range, seq_len: int, heads: int, device: torch.device
) -> Iterator[tuple[slice, Tensor]]:
    """Yields a span's tokens in slices, each with a mask [tokens, seq_len] of the later keys."""
    positions, step = torch.arange(seq_len, device=device), ceil_div(_MAX_SCORES, heads * seq_len)
    for first in range(0, len(tokens), step):
        query_positions = positions[-len(tokens) :][first : first + step]
        start = tokens[first]
        yield slice(start, start + len(query_positions)), positions > query_positions[:, None]


def _split_fp8(cache: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """Views an FP8 layer as bytes and scales, [blocks, kv_heads, 2, block_size, head_dim or 1]."""
    rows = 2 * block_size_of(cache, head_dim)
    data, scales, _ = cache.tensor_split([rows * head_dim, rows * (head_dim + SCALE_BYTES)], 2)
    scales = scales.view(torch.bfloat16).unflatten(2, (-1, 2)).mT
    return data.unflatten(2, (2, -1, head_dim)), scales[..., None]


def _quantize(kv: Tensor) -> tuple[Tensor, Tensor]:
    """Returns keys and values in e4m3, and their largest magnitudes truncated to bfloat16."""
    amax = kv.float().abs().amax(-1, keepdim=True).clamp(min=MIN_SCALE)
    scales = (amax.view(torch.int32) >> 16 << 16).view(torch.float32)
    return (kv.float() * (scales.new_tensor(FP8_MAX) / scales)).to(E4M3), scales.bfloat16()


def _dequantize(data: Tensor, scales: Tensor) -> Tensor:
    return data.float() * (scales.float() / FP8_MAX)
