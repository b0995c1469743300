"""The host memory that a rank shares with its store process, and the copies to and from it."""

import os
import tempfile
from collections.abc import Sequence

import torch
from torch import Tensor

from baton.core.kv_store import HEADER_BYTES
from baton.kernels.block_copy import BlockCopy, prepare_copy
from baton.kernels.events import SideStream, record_event
from baton.kernels.kv_layout import KVCache
from baton.kv_store.protocol import StoreConfig
from baton.worker.pinned_memory import allocate_pinned


def allocate_staging(config: StoreConfig) -> tuple[int, Tensor]:
    """Returns the memory's file descriptor, and the memory as [buffers, slots, slot_bytes]."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("baton-kv-store")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, config.staging_bytes)
    remedy = "each rank needs that much for --kv-store"
    memory = allocate_pinned(config.staging_bytes, config.on_gpu, remedy, descriptor)
    return descriptor, memory.view(-1, config.buffer_slots, config.slot_bytes)


class StagingCopier:
    """Copies blocks between one pool and the staging buffers. Each call waits for its copy.

    On a GPU the blocks pass through one more buffer, in device memory. So the link is crossed by a
    copy engine, and the steps lose multiprocessors only for a kernel of some microseconds.
    """

    def __init__(self, kv_cache: KVCache, staging: Tensor) -> None:
        self._staging, self._device = staging, kv_cache.data.device
        self._stream = SideStream(self._device)
        on_gpu = kv_cache.data.is_cuda
        # Pairs of a slot and a block. On a CPU both are one tensor.
        self._host_ids = torch.zeros(2, staging.shape[1], dtype=torch.int32, pin_memory=on_gpu)
        with self._stream:
            self._ids = self._host_ids.to(self._device)
            self._on_device = torch.zeros_like(staging[0], device=self._device) if on_gpu else None
        slots = staging.flatten(0, 1) if self._on_device is None else self._on_device
        self._saves: list[BlockCopy] = []
        self._loads: list[BlockCopy] = []
        start, (slot_ids, block_ids) = HEADER_BYTES, self._ids
        for blocks in kv_cache.arrays:
            count, _, row_bytes = blocks.shape
            rows = slots[:, start : start + count * row_bytes].unflatten(1, (count, row_bytes))
            self._saves.append(prepare_copy(blocks, rows.transpose(0, 1), block_ids, slot_ids))
            self._loads.append(prepare_copy(rows.transpose(0, 1), blocks, slot_ids, block_ids))
            start += count * row_bytes
        if on_gpu:  # loads the kernels now, with the pool's last block, which never holds KV
            with self._stream:
                for copies in (self._saves, self._loads):
                    self._copy(copies, 0, [0], [kv_cache.arrays[0].shape[1] - 1])
                record_event(self._device).wait()

    def save(self, buffer: int, blocks: Sequence[int]) -> None:
        """Copies blocks into the first slots of a buffer."""
        count = len(blocks)
        with self._stream:
            self._copy(self._saves, buffer, range(count), blocks)
            if self._on_device is not None:
                self._staging[buffer, :count].copy_(self._on_device[:count], non_blocking=True)
            record_event(self._device).wait()

    def load(self, buffer: int, slots: Sequence[int], blocks: Sequence[int]) -> None:
        """Copies some of a buffer's slots, in rising order, into blocks."""
        count = slots[-1] + 1
        with self._stream:
            if self._on_device is not None:
                self._on_device[:count].copy_(self._staging[buffer, :count], non_blocking=True)
            self._copy(self._loads, buffer, slots, blocks)
            record_event(self._device).wait()

    def _copy(
        self, copies: list[BlockCopy], buffer: int, slots: Sequence[int], blocks: Sequence[int]
    ) -> None:
        ids = self._host_ids.numpy()[:, : len(blocks)]
        ids[:] = slots, blocks
        if self._on_device is None:
            ids[0] += buffer * self._staging.shape[1]
        else:
            self._ids.copy_(self._host_ids, non_blocking=True)
        for copy in copies:
            copy(len(blocks))
