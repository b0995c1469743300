"""The multi-token prediction (MTP) layer of DeepSeek-V3 and later families, which drafts tokens."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import AliasChoices
from torch import Tensor

from baton.layers.context import ForwardContext
from baton.layers.linear import Linear
from baton.layers.norm import RMSNorm
from baton.models.decoder import DecoderLayer

# The keys under which a config.json counts its MTP layers.
MTP_LAYER_KEYS = AliasChoices("num_nextn_predict_layers", "num_mtp_layers")


@dataclass(frozen=True)
class MtpLayer:
    """A `DraftLayer` that computes norm(layer(projection([norm(embedding); norm(hidden)]))).

    It is not a module itself: each family registers these parts under its checkpoint's names.

    A token's KV is cached at that token's position, one later than in training, so that a block's
    KV depends on no token after the block. RoPE sees only distances, so the result is the same.
    Position 0 has no previous hidden state, and its input is zero.
    """

    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    projection: Linear
    layer: DecoderLayer
    final_norm: RMSNorm

    @classmethod
    def around(cls, layer: DecoderLayer, final_norm: RMSNorm) -> Self:
        """Creates the input norms and the projection, to go before `layer`."""
        size, eps = len(final_norm.weight), final_norm.eps
        projection = Linear(2 * size, size, bias=False, quantizable=False)
        embedding_norm, hidden_norm = (RMSNorm(size, eps, final_norm.offset) for _ in range(2))
        return cls(embedding_norm, hidden_norm, projection, layer, final_norm)

    def write_kv(
        self, embeddings: Tensor, previous_hidden: Tensor, context: ForwardContext
    ) -> None:
        x = self._project(embeddings, previous_hidden, context)
        self.layer.self_attn.write_kv(self.layer.input_layernorm.forward(x), context)

    def forward(
        self, embeddings: Tensor, previous_hidden: Tensor, context: ForwardContext
    ) -> Tensor:
        x = self._project(embeddings, previous_hidden, context)
        return self.final_norm.forward(*self.layer.forward(x, None, context))

    def _project(
        self, embeddings: Tensor, previous_hidden: Tensor, context: ForwardContext
    ) -> Tensor:
        halves = self.embedding_norm.forward(embeddings), self.hidden_norm.forward(previous_hidden)
        x = self.projection.forward(torch.cat(halves, 1))
        return x.masked_fill_((context.attn_metadata.positions == 0)[:, None], 0)
