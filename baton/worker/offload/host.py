"""The host tier's memory, and the copies to and from it, which run beside the model."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from baton.engine.step import Swap
from baton.kernels.block_copy import prepare_copy
from baton.kernels.events import DeviceEvent, SideStream, record_event
from baton.worker.device_copy import upload
from baton.worker.pinned_memory import allocate_pinned

# With less in a layer, launching its copy takes longer than the copy, so layers go together.
_GROUP_BYTES = 8 << 20
# Adjacent blocks with this much in a layer go to a copy engine, which is faster than a kernel.
_RUN_BYTES = 2 << 20


class _Copy:
    """One direction of a swap, between uint8 tensors [layers, blocks, size]."""

    def __init__(
        self, source: Tensor, target: Tensor, pairs: list[tuple[int, int]], device: torch.device
    ) -> None:
        self._source, self._target = source, target
        ids = np.array([[pair[side] for pair in pairs] for side in (0, 1)], np.int32)
        ids = ids[:, ids[0].argsort()]
        starts = np.flatnonzero((np.diff(ids, prepend=-2) != 1).any(0))
        sizes = np.diff(starts, append=len(pairs))
        is_long = sizes * source.shape[2] >= _RUN_BYTES
        self._runs = np.vstack([ids[:, starts], sizes]).T[is_long].tolist()
        rest = ids[:, ~is_long.repeat(sizes)].copy()
        self._scattered = tuple(upload(rest, device)) if rest.size else None

    def launch(self, layers: range) -> None:
        for layer, (here, there, size) in product(layers, self._runs):
            run = self._source[layer, here : here + size]
            self._target[layer, there : there + size].copy_(run, non_blocking=True)
        if self._scattered:
            sources, targets = self._scattered
            source, target = (x[layers.start : layers.stop] for x in (self._source, self._target))
            prepare_copy(source, target, sources, targets, throttled=True)(len(sources))


class HostTier:
    def __init__(self, cache: Tensor, num_blocks: int) -> None:
        """cache: [layers, blocks, ...]"""
        self._device = cache.device
        self._blocks = cache.flatten(2).view(torch.uint8)
        layers, _, block_bytes = self._blocks.shape
        remedy = "lower --swap-space, which each node takes for itself"
        self._slots = allocate_pinned(layers * num_blocks * block_bytes, cache.is_cuda, remedy)
        self._slots = self._slots.view(layers, num_blocks, block_bytes)
        # The link carries both ways at once.
        self._out, self._in = SideStream(cache.device), SideStream(cache.device)
        self._ready: Sequence[DeviceEvent] = [record_event(cache.device)] * layers
        if num_blocks:  # compiles the kernel; the pool is not in use yet
            self.start(Swap([(0, 0)], [(0, 0)])).wait()

    def start(self, swap: Swap) -> DeviceEvent:
        """Returns the point at which it is done, and all swaps before it."""
        with self._out:
            saves = _Copy(self._blocks, self._slots, swap.saves, self._device)
        with self._in:
            loads = _Copy(self._slots, self._blocks, swap.loads, self._device)
        layers, _, block_bytes = self._blocks.shape
        together = max(_GROUP_BYTES // (max(map(len, swap)) * block_bytes), 1)
        ready: list[DeviceEvent] = []
        for first in range(0, layers, together):
            group = range(first, min(first + together, layers))
            with self._out:
                saves.launch(group)
                saved = record_event(self._device)
            with self._in:
                saved.wait_on_device()  # a load may read what a save writes, or write what it reads
                loads.launch(group)
                ready += [record_event(self._device)] * len(group)
        self._ready = ready
        return ready[-1]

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
