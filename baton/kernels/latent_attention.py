"""Causal attention over a paged latent cache: all heads share a key, whose start is the value."""

import torch
from torch import Tensor

from baton.core.units import ceil_div
from baton.kernels.batch import PagedBatch

MAX_RANK = 512
MAX_ROTARY_DIM = 64
_MOST_SCORES = 1 << 24  # at once, on the CPU


def latent_attention(
    absorbed: Tensor, rotated: Tensor, cache: Tensor, batch: PagedBatch, scale: float
) -> Tensor:
    """Attends each token to its sequence up to itself. The batch's own keys are already stored.

    absorbed, rotated: the two parts of the queries, [tokens, heads, rank or rotary_dim], in which
        only the last dimension has to be contiguous
    cache: one latent layer
    returns [tokens, heads, rank]
    """
    if absorbed.is_cuda:
        from baton.kernels.cuda import latent_attention as kernel

        return kernel.latent_attention(absorbed, rotated, cache, batch, scale)
    (_, heads, rank), starts = absorbed.shape, batch.starts.tolist()
    out = absorbed.new_empty(absorbed.shape)
    queries = torch.cat([absorbed, rotated], 2).float() * scale
    for span in range(int(batch.counts[1])):
        start, end, length = starts[span], starts[span + 1], int(batch.lengths[span])
        blocks = batch.block_tables[batch.rows[span], : ceil_div(length, cache.shape[3])]
        keys = cache[blocks].flatten(0, 3)[:length].float()
        for tokens in torch.arange(start, end).split(ceil_div(_MOST_SCORES, heads * length)):
            is_later = torch.arange(length) > (tokens + length - end)[:, None, None]
            scores = (queries[tokens] @ keys.T).masked_fill_(is_later, -torch.inf)
            out[tokens] = (scores.softmax(2) @ keys[:, :rank]).to(out.dtype)
    return out
