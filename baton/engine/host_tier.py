"""The host tier's memory, and the copies to and from it, which run beside the model."""

import mmap
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from baton.core.errors import BatonError
from baton.core.units import gib
from baton.engine.step import Swap
from baton.engine.uploads import upload
from baton.kernels.blocks import prepare_copy
from baton.kernels.marks import Mark, SideStream, mark

# With less in a layer, launching its copy takes longer than the copy, so layers go together.
_GROUP_BYTES = 8 << 20


class HostTier:
    def __init__(self, cache: Tensor, num_blocks: int) -> None:
        """cache: [layers, blocks, ...]"""
        self._device = cache.device
        self._blocks = cache.flatten(2).view(torch.uint8)
        layers, _, block_bytes = self._blocks.shape
        self._slots = _pinned(layers * num_blocks * block_bytes, cache.is_cuda)
        self._slots = self._slots.view(layers, num_blocks, block_bytes)
        # The link carries both ways at once.
        self._out, self._in = SideStream(cache.device), SideStream(cache.device)
        self._saved: Sequence[Mark] = [mark(cache.device)] * layers
        self._ready: Sequence[Mark] = self._saved
        if num_blocks:  # compiles the kernel; the pool is not in use yet
            self.start(Swap([(0, 0)], [(0, 0)])).wait()

    def start(self, swap: Swap) -> Mark:
        """Returns the point at which it is done, and all swaps before it."""
        with self._out:
            if swap.saves:
                self._saved = self._copy(self._blocks, self._slots, swap.saves, ())
        with self._in:
            # A load may read what a save writes, or write what it reads.
            self._ready = self._copy(self._slots, self._blocks, swap.loads, self._saved)
        return self._ready[-1]

    def gate(self, whole: bool) -> Callable[[int], None] | None:
        """Holds the calling thread's work back until the swaps so far have passed layer 0,
        or with `whole` every layer.

        If other layers come later, it returns what to call after each layer's KV is written.
        """
        ready = self._ready[-1:] if whole else self._ready
        if ready[-1].is_reached():
            return None
        ready[0].wait_on_device()

        def wait_for_next(layer: int) -> None:
            if layer + 1 < len(ready) and ready[layer + 1] is not ready[layer]:
                ready[layer + 1].wait_on_device()

        return None if ready[0] is ready[-1] else wait_for_next

    def _copy(
        self, source: Tensor, target: Tensor, pairs: list[tuple[int, int]], after: Sequence[Mark]
    ) -> list[Mark]:
        """Returns a mark for each layer."""
        layers, _, block_bytes = source.shape
        sources, targets = upload(np.array(pairs, np.int32).reshape(-1, 2).T.copy(), self._device)
        together = max(_GROUP_BYTES // (len(pairs) * block_bytes), 1) if pairs else layers
        if after and not after[-1].is_reached():
            together = min(together, sum(each is after[0] for each in after))
        marks: list[Mark] = []
        for first in range(0, layers, together):
            group = slice(first, min(first + together, layers))
            if after:
                after[group.stop - 1].wait_on_device()
            if pairs:
                copy = prepare_copy(source[group], target[group], sources, targets, is_slow=True)
                copy(len(pairs))
            marks += [mark(self._device)] * (group.stop - first)
        return marks


def _pinned(size_bytes: int, for_gpu: bool) -> Tensor:
    """torch's own pinned memory is rounded up to a power of two."""
    if not size_bytes:
        return torch.empty(0, dtype=torch.uint8)
    remedy = "lower --swap-space, which each node takes for itself"
    try:
        memory = torch.frombuffer(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE), dtype=torch.uint8)
    except (OSError, OverflowError) as error:
        raise BatonError(f"too little host memory for {gib(size_bytes)}; {remedy}") from error
    if for_gpu and int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size_bytes, 0)):
        raise BatonError(f"cannot pin {gib(size_bytes)} of host memory; {remedy}")
    return memory
