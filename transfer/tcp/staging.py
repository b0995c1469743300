"""Takes a GPU pool's blocks through pinned buffers: one is on the socket while the other moves."""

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
    """Lists of one length, on the device after one copy."""
    packed = bytearray().join(struct.pack(f"{len(ids)}i", *ids) for ids in lists)
    ids = torch.frombuffer(packed, dtype=torch.int32).to(device, non_blocking=True)
    return ids.chunk(len(lists))


class _Turn(NamedTuple):
    rows: Tensor  # of one region of the pool
    share: slice  # of the frame's blocks
    buffer: Tensor  # [1, blocks in the share, size]

    @property
    def bytes(self) -> NDArray[np.uint8]:
        return self.buffer.view(1, 1, -1).numpy()


class Stage:
    """One connection's two buffers."""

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
        sources, places = _block_ids(self._device, blocks.tolist(), range(len(blocks)))
        gathered: list[tuple[_Turn, DeviceEvent]] = []

        def flush() -> None:
            turn, done = gathered.pop(0)
            done.wait()
            _native.send_rows(socket, turn.bytes, _ONLY_ROW, self._timeout_s)

        for turn in self._turns(rows, len(blocks)):
            copy_blocks(turn.rows, turn.buffer, sources[turn.share], places[: turn.buffer.shape[1]])
            gathered.append((turn, record_event(self._device)))
            if len(gathered) == len(self._buffers):
                flush()
        while gathered:
            flush()

    def receive(self, socket: int, rows: Tensor, frame: Frame, inlet: "StagedInlet") -> None:
        scattered: list[DeviceEvent] = []
        try:
            for turn in self._turns(rows, len(frame.blocks)):
                if len(scattered) == len(self._buffers):
                    scattered.pop(0).wait()
                _native.receive_rows(socket, turn.bytes, _ONLY_ROW, self._timeout_s)
                grants, blocks = frame.grants[turn.share], frame.blocks[turn.share]
                scattered.append(inlet.scatter(turn.buffer, turn.rows, grants, blocks))
        finally:
            for done in scattered:
                done.wait()

    def _turns(self, rows: Tensor, count: int) -> Iterator[_Turn]:
        size = rows.shape[2]
        most = len(self._buffers[0]) // size
        for region in rows.split(1):
            for first in range(0, count, most):
                self._buffers.reverse()
                blocks = min(most, count - first)
                buffer = self._buffers[0][: blocks * size].view(1, blocks, size)
                yield _Turn(region, slice(first, first + blocks), buffer)


class StagedInlet:
    """Scatters for all of a pool's connections on one stream, so that one wait cuts a grant off."""

    def __init__(self, pool: Pool, gate: _native.Gate) -> None:
        self._device = pool.data.device
        self._gate = gate
        self._stream = torch.cuda.Stream(priority=-1) if pool.data.is_cuda else None
        self._lock = Lock()
        self._latest: DeviceEvent | None = None

    def scatter(
        self, buffer: Tensor, rows: Tensor, grants: NDArray[np.uint64], blocks: NDArray[np.int32]
    ) -> DeviceEvent:
        with self._lock, torch.cuda.stream(self._stream) if self._stream else nullcontext():
            [places] = self._gate.in_force(grants, blocks).nonzero()
            if len(places):
                route = _block_ids(self._device, places.tolist(), blocks[places].tolist())
                copy_blocks(buffer, rows, *route)
            self._latest = record_event(self._device)
            return self._latest

    def drain(self) -> None:
        """Returns when every scatter that the gate has let through is done."""
        with self._lock:
            if self._latest:
                self._latest.wait()
