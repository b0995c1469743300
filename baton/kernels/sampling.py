"""Samples each row's next token, with the Gumbel-max trick.

The result is the kept token with the highest `logit / temperature + noise`. With Gumbel noise that
is a draw from the softmax. The noise is a hash of the row's key and the token's id, the same on
every device. So a draw depends on nothing else in the batch, and rounding in the logits changes it
only where the two best scores tie.

Top-k keeps the k highest logits. Top-p then keeps the fewest of those that hold that share of
their probability. Both also keep every token that ties with the last one kept.

A logit of minus infinity rules its token out. A row that has NaN or plus infinity, or that rules
out every token, gets `NO_TOKEN`.
"""

import torch
from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer
from baton.kernels.metadata import NO_TOKEN, SamplingMetadata
from baton.kernels.reference import uses_reference

_UINT32 = 0xFFFF_FFFF


def sample(logits: Tensor, params: SamplingMetadata) -> Tensor:
    """Returns a token id for each row. [rows, vocabulary] -> [rows] int32"""
    if uses_reference():
        return sample_reference(logits, params)
    if logits.is_cuda:
        from baton.kernels.cuda import sampling

        return sampling.sample(logits, params)
    return torch.from_numpy(_native.sample(buffer(logits), *(p.numpy() for p in params)))


def sample_reference(logits: Tensor, params: SamplingMetadata) -> Tensor:
    logits, vocab_size = logits.float(), logits.shape[1]
    max_logit = logits.amax(1, keepdim=True)
    scores = (logits - max_logit) / params.temperature[:, None]

    ranked = scores.sort(1, descending=True).values
    top_k = params.top_k.where(params.top_k > 0, vocab_size).clamp(max=vocab_size).long()
    in_top_k = ranked >= ranked.gather(1, top_k[:, None] - 1)
    mass = (ranked.double().exp() * in_top_k).cumsum(1)
    last_in_top_p = (mass < params.top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    cutoff = ranked.gather(1, last_in_top_p)

    noisy = scores + _gumbel_noise(params.keys, vocab_size)
    drawn = noisy.where(scores >= cutoff, -torch.inf).argmax(1)
    token_ids = drawn.where(params.temperature > 0, logits.argmax(1))
    return token_ids.where(max_logit[:, 0].isfinite(), NO_TOKEN).int()


def _gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """[rows, 2] -> [rows, vocabulary]"""
    first, second = (keys.view(-1, 2).long() & _UINT32).split(1, 1)
    token_ids = torch.arange(vocab_size, device=keys.device)
    bits = _hash32((_hash32(token_ids ^ first) + second) & _UINT32)
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _hash32(x: Tensor) -> Tensor:
    """Mixes the bits of 32-bit words that are held in int64."""
    x = (x ^ x >> 16) * 0x7FEB352D & _UINT32
    x = (x ^ x >> 15) * 0x846CA68B & _UINT32
    return x ^ x >> 16
