"""What the engine asks of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.core.errors import BatonError
from baton.core.units import gib
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.kernels.metadata import AttentionMetadata
from baton.layers.linear import Embedding
from baton.multimodal.idefics3 import Idefics3Processor

NO_PREDICTOR = (
    "--speculative-config: mtp needs a prediction layer, and this model has none. It takes "
    "DeepSeek-V3 or ERNIE 4.5 with experts, with num_nextn_predict_layers above 0 in config.json; "
    "ngram takes any model"
)


class LastTokens(NamedTuple):
    """The last token of each span."""

    tokens: Tensor  # their places in the batch
    attn_metadata: AttentionMetadata  # of those alone


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """What a forward pass needs besides its input."""

    attn_metadata: AttentionMetadata
    cache: Tensor  # [layers, blocks, ...], as `baton.kernels.kv_layout` lays it out
    on_kv_written: Callable[[int], None]  # told of each layer as soon as its KV is in the cache
    # If given, only these tokens' final hidden states are needed. The others then stop once the
    # last layer has their KV.
    last_tokens: LastTokens | None


class KVSpec(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    is_latent: bool = False  # a token caches one vector of `head_dim`, which all heads read


class Predictor(Protocol):
    """From a token and the final hidden state before it, it guesses the token's own.

    Both are [tokens, hidden]. Its KV is the cache's last layer.
    """

    def write_kv(self, embeddings: Tensor, before: Tensor, context: ForwardContext) -> None:
        """Only writes the KV, and says so."""

    def forward(self, embeddings: Tensor, before: Tensor, context: ForwardContext) -> Tensor: ...


class CausalLM(nn.Module, ABC):
    """Submodules carry the names that their weights have in a checkpoint."""

    kv_spec: KVSpec  # of the whole model, however it is divided
    group: TensorParallelGroup  # the loader sets it
    optional_prefixes: tuple[
        str, ...
    ] = ()  # how the names begin of stored weights that it can do without
    mtp_layer: Predictor | None = None
    ties_head: bool  # `tie_word_embeddings`; see `baton.models.tied_embeddings`
    lm_head: Embedding | None  # None while the embeddings serve as the head

    @classmethod
    @abstractmethod
    def effective_config(cls, model_config: ModelConfig) -> JsonObject:
        """Returns the settings that decide what it computes, however config.json spells them."""

    def add_predictor(self) -> None:
        """Before `divide`. Its weights are among the `skipped`, and `geometry` gains its layer."""
        raise BatonError(NO_PREDICTOR)

    @abstractmethod
    def divide(self, group: TensorParallelGroup) -> None:
        """Keeps one rank's share of the weights, which have no memory yet."""

    @property
    @abstractmethod
    def embeddings(self) -> Embedding:
        """The input embeddings."""

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        return self.embeddings.forward(token_ids)

    @abstractmethod
    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, hidden] -> the final hidden states [tokens or ends, hidden]"""

    @property
    def head(self) -> Embedding:
        """What makes logits of a hidden state."""
        return self.lm_head or self.embeddings

    @property
    def vocab_size(self) -> int:
        return self.head.tokens.whole

    def compute_logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """[tokens, hidden] -> [tokens, vocabulary]"""
        return self.head.logits(hidden, out)

    def untie_head(self) -> None:
        """Gives the head a matrix of its own, which starts as a copy of the embeddings."""
        try:
            self.lm_head = self.lm_head or self.embeddings.clone()
        except torch.OutOfMemoryError as error:
            raise BatonError(
                "these weights have an lm_head.weight that differs from their embeddings, and the "
                f"GPU lacks {gib(self.head.weight.nbytes)} for it; lower --gpu-memory-utilization"
            ) from error

    @property
    def output_embeddings(self) -> Tensor:
        """[this rank's share of the vocabulary, hidden], in the model's dtype"""
        return self.head.weight


class VisionLanguageModel(CausalLM):
    """One that also reads pictures."""

    processor: Idefics3Processor

    @abstractmethod
    def encode(self, tiles: Tensor) -> Tensor:
        """[tiles, side, side, 3] bytes -> the input embeddings [tiles, tile_tokens, hidden]"""
