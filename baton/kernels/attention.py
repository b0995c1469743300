"""Causal attention over paged KV."""

from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer
from baton.kernels.metadata import AttentionMetadata

MAX_HEAD_DIM = 256
HEAD_DIM_MULTIPLE = 8


def paged_attention(qkv: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
    """Attends each token to its sequence up to itself. The batch's own KV is already stored.

    qkv: [tokens, heads + 2 * kv_heads, head_dim]
    cache: one layer, as `baton.kernels.kv_layout` lays it out
    returns [tokens, heads, head_dim]
    """
    if qkv.is_cuda:
        from baton.kernels.cuda import attention

        return attention.paged_attention(qkv, cache, batch)
    out = qkv.new_empty(qkv.shape[0], qkv.shape[1] - 2 * cache.shape[1], qkv.shape[2])
    places = batch.block_tables, batch.rows, batch.query_start_loc, batch.seq_lens
    _native.paged_attention(*map(buffer, (out, qkv, cache, *places)))
    return out
