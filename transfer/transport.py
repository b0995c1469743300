"""The seam at which a transport plugs into the cache messager."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from baton.kernels.blocks import copy_blocks


class TransferError(Exception):
    """A peer's pool cannot be reached. No write to it is under way when this is raised."""


class Channel(ABC):
    """A way into one peer's pool. One thread opens, uses and closes it."""

    @abstractmethod
    def plan(self, sources: Sequence[int], targets: Sequence[int]) -> Callable[[int], None]:
        """Returns a function that sends these blocks of a layer, and returns once they land."""

    @abstractmethod
    def close(self) -> None: ...


class Transport(ABC):
    """Owns a rank's pool, since what memory it must be depends on how peers reach it."""

    name: str
    pool: Tensor  # [layers, blocks, bytes of one block in one layer], uint8
    address: bytes  # what a peer's `open` needs

    @abstractmethod
    def open(self, address: bytes, num_blocks: int) -> Channel: ...


class MappedChannel(Channel):
    """A peer's pool that is mapped into this process, so that a write is a plain copy."""

    def __init__(self, source: Tensor, target: Tensor, unmap: Callable[[], None]) -> None:
        self._source = source
        self._target = target
        self._unmap = unmap

    def plan(self, sources: Sequence[int], targets: Sequence[int]) -> Callable[[int], None]:
        device = self._source.device
        routes = [torch.tensor(ids, dtype=torch.int32, device=device) for ids in (sources, targets)]

        def send(layer: int) -> None:
            copy_blocks(self._source[layer], self._target[layer], *routes)
            if self._source.is_cuda:
                torch.cuda.current_stream().synchronize()

        return send

    def close(self) -> None:
        del self._target
        self._unmap()
