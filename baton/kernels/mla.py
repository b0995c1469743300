"""Causal attention over a paged latent cache: all heads share a key, whose start is the value."""

import torch
from torch import Tensor

from baton.core.units import ceil_div
from baton.kernels.metadata import AttentionMetadata

MAX_RANK = 512
MAX_ROTARY_DIM = 64
_MOST_SCORES = 1 << 24  # at once, on the CPU


def mla_attention(
    absorbed: Tensor, rotated: Tensor, cache: Tensor, batch: AttentionMetadata, scale: float
) -> Tensor:
    """Attends each token to its sequence up to itself. The batch's own keys are already stored.

    absorbed, rotated: the two parts of the queries, [tokens, heads, rank or rotary_dim], in which
        only the last dimension has to be contiguous
    cache: one latent layer
    returns [tokens, heads, rank]
    """
    if absorbed.is_cuda:
        from baton.kernels.cuda import mla as kernel

        return kernel.mla_attention(absorbed, rotated, cache, batch, scale)
    (_, heads, rank), starts = absorbed.shape, batch.query_start_loc.tolist()
    out = absorbed.new_empty(absorbed.shape)
    queries = torch.cat([absorbed, rotated], 2).float() * scale
    for span in range(int(batch.counts[1])):
        start, end, length = starts[span], starts[span + 1], int(batch.seq_lens[span])
        blocks = batch.block_tables[batch.rows[span], : ceil_div(length, cache.shape[3])]
        keys = cache[blocks].flatten(0, 3)[:length].float()
        for tokens in torch.arange(start, end).split(ceil_div(_MOST_SCORES, heads * length)):
            is_later = torch.arange(length) > (tokens + length - end)[:, None, None]
            scores = (queries[tokens] @ keys.T).masked_fill_(is_later, -torch.inf)
            out[tokens] = (scores.softmax(2) @ keys[:, :rank]).to(out.dtype)
    return out
