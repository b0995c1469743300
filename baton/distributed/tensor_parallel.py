"""The collectives of tensor parallelism. On a GPU, each can be captured in a CUDA graph."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from baton.core.shard import UNSHARDED, Shard
from baton.distributed import process_group
from baton.distributed.process_group import Backend


class TensorParallelGroup:
    """The ranks that hold the shards of one model.

    Every rank must make the same calls in the same order. With one rank, they do nothing.
    """

    def __init__(
        self, shard: Shard = UNSHARDED, create_backend: Callable[[str], Backend] | None = None
    ) -> None:
        self.shard = shard
        self._create_backend = create_backend
        self._generations = count()
        self._backend: Backend = None

    def connect(self) -> None:
        """Creates the backend, unless it exists.

        NCCL creates its communicator in the next collective, which therefore must not be captured.
        """
        if self._create_backend and not self._backend:
            self._backend = self._create_backend(f"group {next(self._generations)}")

    def release(self) -> None:
        """Frees NCCL's buffers. Every graph that captured a collective must be destroyed first."""
        backend, self._backend = self._backend, None
        if backend:
            backend.shutdown()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over all ranks, in place. Every rank gets the same bits."""
        if self.shard.size > 1:
            process_group.all_reduce(self._backend, tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites the tensor with rank 0's."""
        if self.shard.size > 1:
            process_group.broadcast(self._backend, tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Stacks the tensors of all ranks: [...] -> [ranks, ...]."""
        if self.shard.size == 1:
            return tensor[None]
        output = tensor.new_empty(self.shard.size, *tensor.shape)
        process_group.all_gather(self._backend, output, tensor)
        return output

    def min(self, value: int, device: torch.device) -> int:
        """Returns the smallest of the ranks' values."""
        return int(self.all_gather(torch.tensor([value], device=device)).min())
