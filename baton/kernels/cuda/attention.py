"""Sends each span of a batch to the attention kernel that is fastest for it."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from baton.kernels.cuda.decode_attention import decode_attention
from baton.kernels.cuda.online_softmax import AttentionShape, attention_shape
from baton.kernels.cuda.pdl import IS_HOPPER_OR_LATER
from baton.kernels.cuda.prefill_attention import prefill_attention
from baton.kernels.metadata import CUDNN_PREFILL_LENGTHS, AttentionMetadata


def paged_attention(qkv: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
    """Implements `AttentionBackend.attend`."""
    shape = attention_shape(qkv, cache)
    out = qkv.new_empty(len(qkv), shape.heads, shape.dim)
    if batch.max_short_spans:
        decode_attention(out, qkv, cache, batch, shape)
    if batch.chunks is None:
        if len(qkv) > batch.short_span_len:
            prefill_attention(out, qkv, cache, batch, shape, range(len(batch.rows)), 0)
        return out

    # cuDNN takes the start of each long prompt. One Triton launch then takes the rest of that
    # prompt, and every chunk up to the next long prompt.
    first, skipped, token = 0, 0, len(qkv) - sum(size for size, _ in batch.chunks)
    for chunk, (size, length) in enumerate(batch.chunks):
        if size == length and size >= CUDNN_PREFILL_LENGTHS[0] and _has_cudnn(qkv.dtype, shape.dim):
            prefill_attention(out, qkv, cache, batch, shape, range(first, chunk), skipped)
            first, skipped = chunk, max(n for n in CUDNN_PREFILL_LENGTHS if n <= size)
            from_cudnn = _attend_with_cudnn(qkv[token : token + skipped], shape)
            if skipped == len(qkv):
                return from_cudnn.contiguous()
            out[token : token + skipped] = from_cudnn
        token += size
    prefill_attention(out, qkv, cache, batch, shape, range(first, len(batch.chunks)), skipped)
    return out


def _has_cudnn(dtype: torch.dtype, head_dim: int) -> bool:
    return IS_HOPPER_OR_LATER and dtype.itemsize == 2 and head_dim <= 128


def _attend_with_cudnn(qkv: Tensor, shape: AttentionShape) -> Tensor:
    q, k, v = qkv.transpose(0, 1)[None].split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out[0].transpose(0, 1)
