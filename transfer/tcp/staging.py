"""Moves the blocks of a GPU pool to and from a socket through pinned host buffers."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton import _native
from baton.kernels.block_copy import copy_blocks
from baton.kernels.events import DeviceEvent, record_event
from transfer.errors import TransferError
from transfer.pool import Pool
from transfer.tcp.frames import Frame

BUFFER_BYTES = 4 << 20
_ONLY_ROW = np.zeros(1, np.int32)


def _block_ids(device: torch.device, *lists: Sequence[int]) -> tuple[Tensor, ...]:
    """Copies lists of equal length to the device, in one transfer."""
    packed = bytearray().join(struct.pack(f"{len(ids)}i", *ids) for ids in lists)
    ids = torch.frombuffer(packed, dtype=torch.int32).to(device, non_blocking=True)
    return ids.chunk(len(lists))


class _Chunk(NamedTuple):
    """The part of a frame that fits in one buffer."""

    rows: Tensor  # of one region of the pool
    blocks: slice  # of the frame's block list
    buffer: Tensor  # [1, blocks in the chunk, size]

    @property
    def bytes(self) -> NDArray[np.uint8]:
        return self.buffer.view(1, 1, -1).numpy()


class StagingBuffers:
    """One connection's two pinned buffers. The socket uses one while the GPU copies the other."""

    def __init__(self, pool: Pool, timeout_s: float) -> None:
        self._device = pool.data.device
        self._timeout_s = timeout_s
        size_bytes = max(BUFFER_BYTES, *(region.block_bytes for region in pool.spec.regions))
        try:
            both = torch.empty(2, size_bytes, dtype=torch.uint8, pin_memory=pool.data.is_cuda)
        except RuntimeError as error:
            raise TransferError(f"cannot pin {2 * size_bytes:,} bytes: {error}") from error
        self._buffers = list(both)

    def send(self, socket: int, rows: Tensor, blocks: NDArray[np.int32]) -> None:
        """Gathers `blocks` of `rows` from the pool, and writes them to the socket."""
        sources, buffer_rows = _block_ids(self._device, blocks.tolist(), range(len(blocks)))
        gathered: list[tuple[_Chunk, DeviceEvent]] = []

        def flush() -> None:
            chunk, done = gathered.pop(0)
            done.wait()
            _native.send_rows(socket, chunk.bytes, _ONLY_ROW, self._timeout_s)

        for chunk in self._chunks(rows, len(blocks)):
            copy_blocks(
                chunk.rows,
                chunk.buffer,
                sources[chunk.blocks],
                buffer_rows[: chunk.buffer.shape[1]],
            )
            gathered.append((chunk, record_event(self._device)))
            if len(gathered) == len(self._buffers):
                flush()
        while gathered:
            flush()

    def receive(self, socket: int, rows: Tensor, frame: Frame, writer: "PoolWriter") -> None:
        """Reads a frame's payload from the socket, and scatters it into `rows`."""
        scattered: list[DeviceEvent] = []
        try:
            for chunk in self._chunks(rows, len(frame.blocks)):
                if len(scattered) == len(self._buffers):
                    scattered.pop(0).wait()
                _native.receive_rows(socket, chunk.bytes, _ONLY_ROW, self._timeout_s)
                grants, blocks = frame.grants[chunk.blocks], frame.blocks[chunk.blocks]
                scattered.append(writer.scatter(chunk.buffer, chunk.rows, grants, blocks))
        finally:
            for done in scattered:
                done.wait()

    def _chunks(self, rows: Tensor, count: int) -> Iterator[_Chunk]:
        """Splits `count` blocks of each region into chunks, which use the buffers in turn."""
        size = rows.shape[2]
        max_blocks = len(self._buffers[0]) // size
        for region in rows.split(1):
            for first in range(0, count, max_blocks):
                self._buffers.reverse()
                blocks = min(max_blocks, count - first)
                buffer = self._buffers[0][: blocks * size].view(1, blocks, size)
                yield _Chunk(region, slice(first, first + blocks), buffer)


class PoolWriter:
    """Copies staged blocks into the pool, for all of its connections.

    All copies use one CUDA stream, so one wait is enough to cut a grant off.
    """

    def __init__(self, pool: Pool, gate: _native.Gate) -> None:
        self._device = pool.data.device
        self._gate = gate
        self._stream = torch.cuda.Stream(priority=-1) if pool.data.is_cuda else None
        self._lock = Lock()
        self._latest: DeviceEvent | None = None

    def scatter(
        self, buffer: Tensor, rows: Tensor, grants: NDArray[np.uint64], blocks: NDArray[np.int32]
    ) -> DeviceEvent:
        """Queues the copy of those blocks whose grants are in force. Returns its event."""
        with self._lock, torch.cuda.stream(self._stream) if self._stream else nullcontext():
            [buffer_rows] = self._gate.in_force(grants, blocks).nonzero()
            if len(buffer_rows):
                block_ids = _block_ids(
                    self._device, buffer_rows.tolist(), blocks[buffer_rows].tolist()
                )
                copy_blocks(buffer, rows, *block_ids)
            self._latest = record_event(self._device)
            return self._latest

    def drain(self) -> None:
        """Waits for every copy that has been queued."""
        with self._lock:
            if self._latest:
                self._latest.wait()
