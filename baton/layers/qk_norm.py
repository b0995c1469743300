"""The RMS norms that some families apply to queries and keys before RoPE."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.layers.parameter import empty_parameter
from baton.layers.weight_loader import NamedLoaders, ShardedModule, ShardRange, WeightLoader


class QKNormSpec(NamedTuple):
    """Declares the norms. By default each head is normalized by itself, with a shared weight."""

    eps: float
    weight_offset: float = 0.0  # is added to the weights; Gemma 3's is 1
    norms_values: bool = False  # each value head is normalized too, with no weight
    across_heads: bool = False  # one norm takes all of a token's queries, and one all its keys


class QKNormWeight(ShardedModule):
    """The weight of the norm on queries or on keys: one head's, or that of all heads."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.weight = empty_parameter(heads * head_dim)
        self._head_dim, self._elements = head_dim, ShardRange.full(heads * head_dim)
        self._share = 1 / (heads * head_dim)  # of this rank's squares in the mean over all ranks

    def shard_heads(self, heads_by_rank: list[range], rank: int) -> None:
        """Keeps a rank's heads of a norm across heads. Several ranks may have the same ones."""
        heads = heads_by_rank[rank]
        self._elements = self._elements.narrow(heads, self._head_dim)
        self._share = 1 / (self._elements.full_size * heads_by_rank.count(heads))
        self.weight = empty_parameter(self._elements.size)

    def weight_loaders(self, path: str) -> NamedLoaders:
        yield f"{path}.weight", WeightLoader.into(self.weight, self._elements)

    def mean_square(self, heads: Tensor) -> Tensor:
        """Returns this rank's term of each token's mean square, in float32."""
        norms: Tensor = torch.linalg.vector_norm(heads, dim=(1, 2), dtype=torch.float32)
        return norms.square() * self._share


def normalize_across_heads(
    tensors: list[Tensor], norms: list[QKNormWeight], eps: float, group: TensorParallelGroup
) -> None:
    """Normalizes each [tokens, heads, head_dim] in place, over the heads of all ranks."""
    pairs = list(zip(tensors, norms, strict=True))
    mean_squares = group.all_reduce(torch.stack([norm.mean_square(x) for x, norm in pairs]))
    for (x, norm), scale in zip(pairs, (mean_squares + eps).rsqrt(), strict=True):
        torch.mul(x * scale[:, None, None], norm.weight.view(x.shape[1:]), out=x)
