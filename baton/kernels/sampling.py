"""Picks each row's next token.

The winner is the kept token with the highest `logit / temperature + noise`. With Gumbel noise that
is a draw from the softmax. The noise is a hash of the row's key and the token's id, the same on
every device, so a draw depends on nothing else in the batch, and rounding in the logits changes it
only where the two best scores tie.

Top-k keeps the k highest logits. Top-p then keeps the fewest of those that hold that share of
their probability. Both keep all that tie with their last.

A logit of minus infinity rules its token out. A row that has NaN or plus infinity, or that rules
out every token, gets `NO_TOKEN`.
"""

import torch
from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer
from baton.kernels.metadata import SamplingMetadata


def sample(logits: Tensor, params: SamplingMetadata) -> Tensor:
    """[rows, vocabulary] -> [rows] int32"""
    if logits.is_cuda:
        from baton.kernels.cuda import sampling

        return sampling.sample(logits, params)
    return torch.from_numpy(_native.sample(buffer(logits), *(p.numpy() for p in params)))
