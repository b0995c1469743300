"""Causal attention over paged KV."""

import torch
from torch import Tensor

from baton import _native
from baton.kernels.batch import PagedBatch

MAX_HEAD_DIM = 256
HEAD_DIM_MULTIPLE = 8


def paged_attention(qkv: Tensor, cache: Tensor, batch: PagedBatch) -> Tensor:
    """Attends each token to its sequence up to itself. The batch's own KV is already stored.

    qkv: [tokens, heads + 2 * kv_heads, head_dim]
    cache: [blocks, kv_heads, 2, block_size, head_dim]
    returns [tokens, heads, head_dim]
    """
    if qkv.is_cuda:
        from baton.kernels.cuda import attention

        return attention.paged_attention(qkv, cache, batch)
    queries = qkv[:, : -2 * cache.shape[1]].float().contiguous()
    out = torch.empty_like(queries)
    _native.paged_attention(
        out.numpy(),
        queries.numpy(),
        (cache.view(torch.int16) if cache.dtype is torch.bfloat16 else cache).numpy(),
        batch.block_tables.numpy(),
        batch.rows.numpy(),
        batch.starts.numpy(),
        batch.lengths.numpy(),
    )
    return out.to(qkv.dtype)
