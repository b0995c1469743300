"""The ways in which weights reach a rank from another process's memory. Nothing is pickled.

The sender, usually a trainer, fills one fixed-size bucket again and again. Each rank copies its
shards out of its own view of that bucket.
"""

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
IPC_UNAVAILABLE = "ipc cannot connect the trainer's GPU"  # the client falls back to shm on this
_NOT_LOCAL = "the trainer is on another host or in another container; use gloo or nccl"


class BroadcastError(BatonError):
    """A broadcast failed or timed out."""

    def __init__(self, kind: WeightTransportKind, reason: str) -> None:
        super().__init__(
            f"the {kind} broadcast failed, so the trainer or a node may have died; "
            f"send the update again: {reason}"
        )
        self.reason = reason


class WeightTransport(ABC):
    """One process's end of a weight update: a bucket that sender and receivers both see."""

    bucket: Tensor  # uint8, flat
    address: str  # what the ranks need to open the trainer's bucket

    @abstractmethod
    def __init__(self, spec: WeightTransportSpec, host: str) -> None:
        """Creates the bucket as the sender if `spec` has no address, or else opens it.

        `host` is this process's address, for a transport that listens.
        """

    def set_world_size(self, world_size: int) -> None:
        """Tells the sender how many processes take part, itself included."""
        return

    def transfer(self, size_bytes: int) -> None:
        """Makes the bucket's first bytes visible to the receivers. All ends call it together."""
        return

    def close(self) -> None:
        del self.bucket


class ShmWeightTransport(WeightTransport):
    """A bucket in a shared-memory file, for a trainer on the same host."""

    def __init__(self, spec: WeightTransportSpec, host: str) -> None:
        self._is_sender, self.address = not spec.address, spec.address
        if self._is_sender:
            folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
            descriptor, self.address = tempfile.mkstemp(prefix=_FILE_PREFIX, dir=folder)
            os.ftruncate(descriptor, spec.size_bytes)
        elif _is_bucket(Path(self.address), spec.size_bytes):
            descriptor = os.open(self.address, os.O_RDWR)
        else:
            raise BatonError(f"{self.address} is no bucket here: {_NOT_LOCAL}")
        with open(descriptor, "r+b"):
            memory = mmap.mmap(descriptor, spec.size_bytes)
        self.bucket = torch.frombuffer(memory, dtype=torch.uint8)

    def close(self) -> None:
        super().close()
        if self._is_sender:
            os.unlink(self.address)


def _is_bucket(path: Path, size_bytes: int) -> bool:
    """Returns whether the path is a bucket file, so that an update cannot read any other file."""
    if not (path.name.startswith(_FILE_PREFIX) and path.exists()):
        return False
    found = path.lstat()
    return stat.S_ISREG(found.st_mode) and found.st_size == size_bytes


class IpcWeightTransport(WeightTransport):
    """A bucket in the trainer's GPU memory, which ranks on the same host open by CUDA IPC."""

    def __init__(self, spec: WeightTransportSpec, host: str) -> None:
        self._is_sender, self.address = not spec.address, spec.address
        handle, _, sender_scope = spec.address.partition(" ")
        if not torch.cuda.is_available():
            raise BatonError(f"{IPC_UNAVAILABLE}: ipc needs a GPU at both ends; use shm")
        if self._is_sender:
            self.bucket = cuda_driver.allocate(spec.size_bytes)
            self.address = f"{cuda_driver.export(self.bucket).hex()} {pid_scope()}"
        elif sender_scope == pid_scope():
            try:
                self.bucket = cuda_driver.open_exported(bytes.fromhex(handle), spec.size_bytes)
            except cuda_driver.DriverError as error:
                raise BatonError(f"{IPC_UNAVAILABLE}: {error}; use shm") from error
        else:
            raise BatonError(_NOT_LOCAL)

    def close(self) -> None:
        if not self._is_sender:
            cuda_driver.close(self.bucket.data_ptr())
        super().close()


class BroadcastWeightTransport(WeightTransport):
    """A bucket in each process, filled by a gloo or NCCL broadcast. It works across hosts.

    It has its own process group, so it does not disturb the trainer's.
    """

    def __init__(self, spec: WeightTransportSpec, host: str) -> None:
        self._kind, self._host = spec.kind, host
        self._rank, self._world_size = spec.rank, spec.world_size
        self._group: process_group.BroadcastGroup | None = None
        device = "cuda" if spec.kind is WeightTransportKind.NCCL else "cpu"
        self.bucket = torch.empty(spec.size_bytes, dtype=torch.uint8, device=device)
        if spec.address:
            name, _, port = spec.address.rpartition(":")
            self.address = spec.address
            connect = partial(process_group.connect_to_store, name.strip("[]"), int(port), _TIMEOUT)
            self._store = self._with_deadline(connect)
        else:
            self._store = process_group.open_store(host, _TIMEOUT)
            self.address = with_port(host, self._store.port)

    def set_world_size(self, world_size: int) -> None:
        self._world_size = world_size

    def transfer(self, size_bytes: int) -> None:
        self.broadcast(self.bucket[:size_bytes])

    def broadcast(self, tensor: Tensor, source_rank: int = 0) -> None:
        """Returns when `tensor` holds the source rank's bytes. Raises `BroadcastError`."""
        # The group is not joined sooner, as that waits for all members, and one may have refused.
        if not self._group:
            gloo_host = self._host if self._kind is WeightTransportKind.GLOO else None
            arguments = self._store, self._rank, self._world_size, gloo_host
            self._group = self._with_deadline(partial(process_group.BroadcastGroup, *arguments))
        self._with_deadline(partial(self._group.broadcast, tensor, source_rank))

    def close(self) -> None:
        self._leave_group()
        del self._store
        super().close()

    def _with_deadline(self, call: Callable[[], T]) -> T:
        """Runs a call that waits for other members. Leaves the group if it fails or times out.

        The call runs in its own thread, since torch's timeouts do not cover a frozen store.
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
            self._leave_group()  # so that the members that wait for this one fail too
            reason = str(error).partition("\n")[0] or "the sender does not answer"
            raise BroadcastError(self._kind, reason) from error

    def _leave_group(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()


WEIGHT_TRANSPORTS: dict[WeightTransportKind, type[WeightTransport]] = {
    WeightTransportKind.SHM: ShmWeightTransport,
    WeightTransportKind.IPC: IpcWeightTransport,
    WeightTransportKind.GLOO: BroadcastWeightTransport,
    WeightTransportKind.NCCL: BroadcastWeightTransport,
}
