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
from baton.kernels.batch import PagedBatch
from baton.media.tiling import Tiling
from baton.models.group import Group
from baton.models.layers import Embedding

NO_PREDICTOR = (
    "--speculative-config: mtp needs a prediction layer, and this model has none. It takes "
    "DeepSeek-V3 or ERNIE 4.5 with experts, with num_nextn_predict_layers above 0 in config.json; "
    "ngram takes any model"
)


class Ends(NamedTuple):
    """The last token of each span."""

    tokens: Tensor  # their places in the batch
    batch: PagedBatch  # of those alone


@dataclass(frozen=True, slots=True)
class Context:
    """What a forward pass needs besides its input."""

    batch: PagedBatch
    cache: Tensor  # [layers, blocks, ...], as `baton.kernels.cache` lays it out
    written: Callable[[int], None]  # told of each layer as soon as its KV is in the cache
    # If given, only these tokens' final hidden states are needed. The others then stop once the
    # last layer has their KV.
    ends: Ends | None


class Geometry(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    is_latent: bool = False  # a token caches one vector of `head_dim`, which all heads read


class Predictor(Protocol):
    """From a token and the final hidden state before it, it guesses the token's own.

    Both are [tokens, hidden]. Its KV is the cache's last layer.
    """

    def store(self, embeddings: Tensor, before: Tensor, context: Context) -> None:
        """Only writes the KV, and says so."""

    def forward(self, embeddings: Tensor, before: Tensor, context: Context) -> Tensor: ...


class CausalModel(nn.Module, ABC):
    """Submodules carry the names that their weights have in a checkpoint."""

    geometry: Geometry  # of the whole model, however it is divided
    group: Group  # the loader sets it
    skipped: tuple[str, ...] = ()  # how the names begin of stored weights that it can do without
    predictor: Predictor | None = None
    ties_head: bool  # `tie_word_embeddings`; see `baton.models.tying`
    lm_head: Embedding | None  # None while the embeddings serve as the head

    @classmethod
    @abstractmethod
    def meaning(cls, model_config: ModelConfig) -> JsonObject:
        """Returns the settings that decide what it computes, however config.json spells them."""

    def add_predictor(self) -> None:
        """Before `divide`. Its weights are among the `skipped`, and `geometry` gains its layer."""
        raise BatonError(NO_PREDICTOR)

    @abstractmethod
    def divide(self, group: Group) -> None:
        """Keeps one rank's share of the weights, which have no memory yet."""

    @property
    @abstractmethod
    def embeddings(self) -> Embedding:
        """The input embeddings."""

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        return self.embeddings.forward(token_ids)

    @abstractmethod
    def forward(self, embeddings: Tensor, context: Context) -> Tensor:
        """[tokens, hidden] -> the final hidden states [tokens or ends, hidden]"""

    @property
    def head(self) -> Embedding:
        """What makes logits of a hidden state."""
        return self.lm_head or self.embeddings

    def untie(self) -> None:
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


class VisionModel(CausalModel):
    """One that also reads pictures."""

    tiling: Tiling

    @abstractmethod
    def encode(self, tiles: Tensor) -> Tensor:
        """[tiles, side, side, 3] bytes -> the input embeddings [tiles, tile_tokens, hidden]"""
