"""What the ranks of a node compute together. On a GPU each call can be part of a CUDA graph."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from baton.core.shard import UNSHARDED, Shard
from baton.distributed import process_group
from baton.distributed.process_group import Backend


class TensorParallelGroup:
    """Every rank has to make the same calls, in the same order. Alone, they do nothing."""

    def __init__(
        self, shard: Shard = UNSHARDED, connect: Callable[[str], Backend] | None = None
    ) -> None:
        self.shard = shard
        self._connect = connect
        self._connections = count()
        self._backend: Backend = None

    def connect(self) -> None:
        """NCCL makes its communicator in the first call after this, which no graph may hold."""
        if self._connect and not self._backend:
            self._backend = self._connect(f"group {next(self._connections)}")

    def release(self) -> None:
        """Gives back NCCL's buffers. No graph that holds a call may be left."""
        backend, self._backend = self._backend, None
        if backend:
            backend.shutdown()

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum of every rank's part, in place. All get the same bits."""
        if self.shard.size > 1:
            process_group.add_up(self._backend, part)
        return part

    def broadcast(self, value: Tensor) -> Tensor:
        """Rank 0's value, in place."""
        if self.shard.size > 1:
            process_group.broadcast(self._backend, value)
        return value

    def all_gather(self, part: Tensor) -> Tensor:
        """[...] -> [ranks, ...]"""
        if self.shard.size == 1:
            return part[None]
        parts = part.new_empty(self.shard.size, *part.shape)
        process_group.gather(self._backend, parts, part)
        return parts

    def min(self, value: int, device: torch.device) -> int:
        return int(self.all_gather(torch.tensor([value], device=device)).min())
