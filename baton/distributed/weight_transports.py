"""Both ends of each way from a trainer's bucket to the ranks. Nothing here is pickled."""

import mmap
import os
import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from pathlib import Path
from threading import Thread
from typing import TypeVar

import torch
from torch import Tensor

from baton.core.addresses import with_port
from baton.core.errors import BatonError
from baton.core.weight_updates import WeightTransportKind, WeightTransportSpec
from baton.distributed import cuda_driver, process_group
from baton.telemetry.processes import pid_scope

T = TypeVar("T")

_FILE_PREFIX = "baton-weights-"
_TIMEOUT = timedelta(seconds=60)
NO_IPC = "ipc cannot reach the trainer's GPU"  # a client that sees this can use shm
_ELSEWHERE = "the trainer is on another host or in another container; use gloo or nccl"


class WeightTransport(ABC):
    """One process's view of the bucket."""

    bucket: Tensor  # uint8, flat
    address: str

    @abstractmethod
    def __init__(self, conduit: WeightTransportSpec, host: str) -> None:
        """With no address in the `conduit`, this is the trainer's end, which makes the bucket."""

    def join(self, world_size: int) -> None:
        """Tells the trainer's end how many there are."""
        return

    def pass_on(self, size_bytes: int) -> None:
        """All ends call it at once. Afterwards each has the bucket's first bytes."""
        return

    def close(self) -> None:
        del self.bucket


class _SharedFile(WeightTransport):
    def __init__(self, conduit: WeightTransportSpec, host: str) -> None:
        self._is_ours, self.address = not conduit.address, conduit.address
        if self._is_ours:
            folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
            descriptor, self.address = tempfile.mkstemp(prefix=_FILE_PREFIX, dir=folder)
            os.ftruncate(descriptor, conduit.size_bytes)
        elif _is_bucket(Path(self.address), conduit.size_bytes):
            descriptor = os.open(self.address, os.O_RDWR)
        else:
            raise BatonError(f"{self.address} is no bucket here: {_ELSEWHERE}")
        with open(descriptor, "r+b"):
            memory = mmap.mmap(descriptor, conduit.size_bytes)
        self.bucket = torch.frombuffer(memory, dtype=torch.uint8)

    def close(self) -> None:
        super().close()
        if self._is_ours:
            os.unlink(self.address)


def _is_bucket(path: Path, size_bytes: int) -> bool:
    if not (path.name.startswith(_FILE_PREFIX) and path.exists()):
        return False
    found = path.lstat()
    return stat.S_ISREG(found.st_mode) and found.st_size == size_bytes


class _CudaIpc(WeightTransport):
    def __init__(self, conduit: WeightTransportSpec, host: str) -> None:
        self._is_ours, self.address = not conduit.address, conduit.address
        handle, _, their_scope = conduit.address.partition(" ")
        if not torch.cuda.is_available():
            raise BatonError(f"{NO_IPC}: ipc needs a GPU at both ends; use shm")
        if self._is_ours:
            self.bucket = cuda_driver.allocate(conduit.size_bytes)
            self.address = f"{cuda_driver.export(self.bucket).hex()} {pid_scope()}"
        elif their_scope == pid_scope():
            try:
                self.bucket = cuda_driver.open_exported(bytes.fromhex(handle), conduit.size_bytes)
            except cuda_driver.DriverError as error:
                raise BatonError(f"{NO_IPC}: {error}; use shm") from error
        else:
            raise BatonError(_ELSEWHERE)

    def close(self) -> None:
        if not self._is_ours:
            cuda_driver.close(self.bucket.data_ptr())
        super().close()


class BroadcastTransport(WeightTransport):
    """A process group of its own, so that the trainer's groups are left alone."""

    def __init__(self, conduit: WeightTransportSpec, host: str) -> None:
        self._kind, self._host = conduit.kind, host
        self._rank, self._world_size = conduit.rank, conduit.world_size
        self._group: process_group.BroadcastGroup | None = None
        device = "cuda" if conduit.kind is WeightTransportKind.NCCL else "cpu"
        self.bucket = torch.empty(conduit.size_bytes, dtype=torch.uint8, device=device)
        if conduit.address:
            name, _, port = conduit.address.rpartition(":")
            self.address = conduit.address
            reach = partial(process_group.reach_store, name.strip("[]"), int(port), _TIMEOUT)
            self._store = self._attempt(reach)
        else:
            self._store = process_group.open_store(host, _TIMEOUT)
            self.address = with_port(host, self._store.port)

    def join(self, world_size: int) -> None:
        self._world_size = world_size

    def pass_on(self, size_bytes: int) -> None:
        if not self._group:  # not sooner: it waits for all ends, and one may have refused
            gloo_host = self._host if self._kind is WeightTransportKind.GLOO else None
            place = self._store, self._rank, self._world_size, gloo_host
            self._group = self._attempt(partial(process_group.BroadcastGroup, *place))
        self._attempt(partial(self._group.broadcast, self.bucket[:size_bytes]))

    def close(self) -> None:
        self._leave_group()
        del self._store
        super().close()

    def _attempt(self, call: Callable[[], T]) -> T:
        """Runs a call that waits for other ends, and gives it up if it fails or takes too long.

        It has a thread of its own, since torch's timeouts do not cover a store that is frozen.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(error)

        Thread(target=run, name="broadcast", daemon=True).start()
        try:
            return outcome.result(1.5 * _TIMEOUT.total_seconds())
        except (RuntimeError, TimeoutError) as error:
            self._leave_group()  # so that the ends that wait for this one fail too
            reason = str(error).partition("\n")[0] or "the trainer does not answer"
            raise BatonError(
                f"the {self._kind} broadcast failed, so the trainer or a node may have died; "
                f"send the update again: {reason}"
            ) from error

    def _leave_group(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()


WEIGHT_TRANSPORTS: dict[WeightTransportKind, type[WeightTransport]] = {
    WeightTransportKind.SHM: _SharedFile,
    WeightTransportKind.IPC: _CudaIpc,
    WeightTransportKind.GLOO: BroadcastTransport,
    WeightTransportKind.NCCL: BroadcastTransport,
}
