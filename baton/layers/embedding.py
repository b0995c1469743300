"""Embedding layers, for tokens and for image patches."""

import torch
from torch import Tensor, nn

from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.kernels.linear import linear
from baton.layers.parameter import empty_parameter
from baton.layers.weight_loader import NamedLoaders, ShardedModule, ShardRange, WeightLoader


class Embedding(ShardedModule):
    """A token embedding matrix, sharded by vocabulary. It also serves as the LM head."""

    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = empty_parameter(vocab_size, hidden_size)
        self.vocab = ShardRange.full(vocab_size)
        self._group: TensorParallelGroup | None = None  # None while it is not sharded

    def shard_weights(self, group: TensorParallelGroup) -> None:
        """Keeps this rank's part of the vocabulary.

        `all_gather` needs equal parts, so a vocabulary that does not divide evenly stays whole.
        """
        if self.vocab.full_size % group.shard.size == 0:
            self._group = group
            self.vocab = self.vocab.narrow(group.shard.local_range(self.vocab.full_size))
            self.weight = empty_parameter(self.vocab.size, self.weight.shape[1])

    def clone(self) -> "Embedding":
        copy = Embedding(0, 0)
        copy.weight = nn.Parameter(self.weight.clone(), requires_grad=False)
        copy.vocab, copy._group = self.vocab, self._group
        return copy

    def weight_loaders(self, path: str) -> NamedLoaders:
        yield f"{path}.weight", WeightLoader.into(self.weight, self.vocab)

    def forward(self, token_ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        if not self._group:
            return nn.functional.embedding(token_ids, self.weight)
        rows = token_ids - self.vocab.local.start
        local_rows = rows.clamp(0, self.vocab.size - 1)
        embeddings = nn.functional.embedding(local_rows, self.weight)
        return self._group.all_reduce(embeddings.masked_fill_((local_rows != rows)[:, None], 0))

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """[tokens, hidden] -> [tokens, vocabulary]"""
        if not self._group:
            return linear(hidden, self.weight, out=out)
        return torch.cat(self._group.all_gather(linear(hidden, self.weight)).unbind(), 1, out=out)


class PatchEmbedding(nn.Module):
    """Embeds an image's patches: a convolution with no overlap, computed as one matmul."""

    def __init__(self, hidden_size: int, patch_size: int) -> None:
        super().__init__()
        self.weight = empty_parameter(hidden_size, 3, patch_size, patch_size)
        self.bias = empty_parameter(hidden_size)

    def forward(self, pixels: Tensor) -> Tensor:
        """[tiles, height, width, 3] -> [tiles * patches, hidden]"""
        size = self.weight.shape[-1]
        patches = pixels.unfold(1, size, size).unfold(2, size, size)
        return linear(patches.reshape(-1, 3 * size * size), self.weight.flatten(1), self.bias)
