"""What the engine asks of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from baton.kernels.batch import PagedBatch


@dataclass(frozen=True, slots=True)
class Context:
    """What a forward pass needs besides its input."""

    batch: PagedBatch
    cache: Tensor  # [layers, blocks, kv_heads, 2, block_size, head_dim]
    written: Callable[[int], None]  # told of each layer as soon as its KV is in the cache
    wanted: Tensor | None  # the tokens whose final hidden states are needed; None for all

    def keep_wanted(self, x: Tensor) -> Tensor:
        return x if self.wanted is None else x.index_select(0, self.wanted)


class Geometry(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int


class CausalModel(nn.Module, ABC):
    """Submodules carry the names that their weights have in a checkpoint."""

    geometry: Geometry

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]"""

    @abstractmethod
    def forward(self, embeddings: Tensor, context: Context) -> Tensor:
        """[tokens, hidden] -> the final hidden states [wanted tokens, hidden]"""

    @property
    @abstractmethod
    def output_embeddings(self) -> Tensor:
        """[vocabulary, hidden]: a hidden state's products with these are its logits."""
