"""The extra layer with which some models predict the token after the next (MTP)."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import AliasChoices
from torch import Tensor

from baton.layers.linear import Linear, RMSNorm
from baton.models.base import ForwardContext
from baton.models.llama import Layer

# The keys under which a config.json counts such layers.
PREDICTION_LAYERS = AliasChoices("num_nextn_predict_layers", "num_mtp_layers")


@dataclass(frozen=True)
class MtpLayer:
    """A `Predictor`. Its parts are the model's submodules, named as each family stores them.

    A token and the hidden state before it make one entry. That is kept at the token's position,
    one later than in training, so that a block's KV depends on no token after the block. RoPE
    sees only distances. Position 0 has nothing before it, and its entry is made from zeros.
    """

    token_norm: RMSNorm
    hidden_norm: RMSNorm
    projection: Linear
    layer: Layer
    final_norm: RMSNorm
    cos_sin: Tensor

    @classmethod
    def around(cls, layer: Layer, final_norm: RMSNorm, cos_sin: Tensor) -> Self:
        size, eps = len(final_norm.weight), final_norm.eps
        projection = Linear(2 * size, size, bias=False)
        return cls(RMSNorm(size, eps), RMSNorm(size, eps), projection, layer, final_norm, cos_sin)

    def write_kv(self, embeddings: Tensor, before: Tensor, context: ForwardContext) -> None:
        x = self.layer.input_layernorm.forward(self._join(embeddings, before, context), None)
        self.layer.self_attn.store(x, self.cos_sin, context)

    def forward(self, embeddings: Tensor, before: Tensor, context: ForwardContext) -> Tensor:
        x = self._join(embeddings, before, context)
        return self.final_norm.forward(*self.layer.forward(x, None, self.cos_sin, context))

    def _join(self, embeddings: Tensor, before: Tensor, context: ForwardContext) -> Tensor:
        halves = self.token_norm.forward(embeddings, None), self.hidden_norm.forward(before, None)
        x = self.projection.forward(torch.cat(halves, 1))
        return x.masked_fill_((context.attn_metadata.positions == 0)[:, None], 0)
