"""The host tier's memory, and the copies between it and the device."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from baton.kernels.block_copy import prepare_copy
from baton.kernels.events import DeviceEvent, SideStream, record_event
from baton.kernels.kv_layout import KVCache
from baton.kv_cache.tiers.base import Swap
from baton.kv_cache.tiers.host import HOST_TIER
from baton.worker.device_copy import to_device
from baton.worker.offload.base import TierStorage
from baton.worker.pinned_memory import allocate_pinned

# Layers are copied in groups of this size, since a smaller copy is faster than its launch.
_LAYER_GROUP_BYTES = 8 << 20
# Adjacent blocks with this much in a layer go to a copy engine, which is faster than a kernel.
_LONG_RUN_BYTES = 2 << 20


class HostStorage(TierStorage):
    """Keeps KV blocks in pinned host memory, and swaps them layer by layer on side streams.

    It copies the pool's arrays, so it need not know which cache group a block serves.
    """

    name = HOST_TIER

    def __init__(self, kv_cache: KVCache, num_slots: int) -> None:
        self._device = device = kv_cache.data.device
        self._layer_arrays, arrays = kv_cache.layer_arrays, kv_cache.arrays
        shapes = [(len(blocks), num_slots, blocks.shape[2]) for blocks in arrays]
        sizes = list(map(math.prod, shapes))
        remedy = "lower --swap-space, which each node takes for itself"
        memory = allocate_pinned(sum(sizes), kv_cache.data.is_cuda, remedy)
        slots = map(Tensor.view, memory.split(sizes), shapes)
        self._arrays = list(zip(arrays, slots, strict=True))  # (on the device, on the host)
        # Two streams, since the link carries both directions at once.
        self._save_stream, self._load_stream = SideStream(device), SideStream(device)
        self._arrays_done: Sequence[DeviceEvent] = [record_event(device)] * sum(map(len, arrays))
        if num_slots:  # compiles the kernel, while the pool is not in use yet
            self.start(Swap(HOST_TIER, [(0, 0)], [(0, 0)]))()

    def start(self, swap: Swap) -> Callable[[], None]:
        self._arrays_done = [done for array in self._arrays for done in self._copy(swap, *array)]
        return self._arrays_done[-1].wait

    def _copy(self, swap: Swap, blocks: Tensor, slots: Tensor) -> list[DeviceEvent]:
        """Queues the swap for the arrays of one width. Returns an event for each array."""
        with self._save_stream:
            saves = _BlockCopy(blocks, slots, swap.saves, self._device)
        with self._load_stream:
            loads = _BlockCopy(slots, blocks, swap.loads, self._device)
        layers, _, block_bytes = blocks.shape
        layer_bytes = max(len(swap.saves), len(swap.loads)) * block_bytes
        group_size = max(_LAYER_GROUP_BYTES // layer_bytes, 1)
        layers_done: list[DeviceEvent] = []
        for first in range(0, layers, group_size):
            group = range(first, min(first + group_size, layers))
            with self._save_stream:
                saves.launch(group)
                saved = record_event(self._device)
            with self._load_stream:
                saved.wait_on_device()  # a load may read what a save writes, or write what it reads
                loads.launch(group)
                layers_done += [record_event(self._device)] * len(group)
        return layers_done

    def wait_for_swaps(self, all_layers: bool) -> Callable[[int], None] | None:
        last = self._arrays_done[-1]
        if last.is_reached():
            return None
        done = [last] if all_layers else [self._arrays_done[each] for each in self._layer_arrays]
        done[0].wait_on_device()

        def wait_for_next(layer: int) -> None:
            if layer + 1 < len(done) and done[layer + 1] is not done[layer]:
                done[layer + 1].wait_on_device()

        return None if done[0] is last else wait_for_next


class _BlockCopy:
    """One direction of a swap, between uint8 tensors [layers, blocks, bytes]."""

    def __init__(
        self, source: Tensor, target: Tensor, pairs: list[tuple[int, int]], device: torch.device
    ) -> None:
        self._source, self._target = source, target
        ids = np.array([[pair[side] for pair in pairs] for side in (0, 1)], np.int32)
        ids = ids[:, ids[0].argsort()]
        # A run is a stretch of blocks that are adjacent on both sides.
        run_starts = np.flatnonzero((np.diff(ids, prepend=-2) != 1).any(0))
        run_sizes = np.diff(run_starts, append=len(pairs))
        is_long = run_sizes * source.shape[2] >= _LONG_RUN_BYTES
        self._long_runs = np.vstack([ids[:, run_starts], run_sizes]).T[is_long].tolist()
        rest = ids[:, ~is_long.repeat(run_sizes)].copy()
        self._scattered = tuple(to_device(rest, device)) if rest.size else None

    def launch(self, layers: range) -> None:
        for layer, (first_source, first_target, size) in product(layers, self._long_runs):
            run = self._source[layer, first_source : first_source + size]
            self._target[layer, first_target : first_target + size].copy_(run, non_blocking=True)
        if self._scattered:
            sources, targets = self._scattered
            source, target = (x[layers.start : layers.stop] for x in (self._source, self._target))
            prepare_copy(source, target, sources, targets, throttled=True)(len(sources))
