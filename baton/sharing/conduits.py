"""Both ends of each way from a trainer's bucket to the ranks. Nothing here is pickled."""

import mmap
import os
import stat
import tempfile
from abc import ABC, abstractmethod
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from baton.core.addresses import with_port
from baton.core.errands import Conduit, ConduitKind
from baton.core.errors import BatonError
from baton.sharing import backends, cuda_driver
from baton.telemetry.processes import scope

_FILE_PREFIX = "baton-weights-"
_TIMEOUT = timedelta(seconds=60)
_ELSEWHERE = "the trainer is on another host or in another container; use gloo or nccl"


class End(ABC):
    """One process's view of the bucket."""

    bucket: Tensor  # uint8, flat
    address: str

    @abstractmethod
    def __init__(self, conduit: Conduit, host: str) -> None:
        """With no address in the `conduit`, this is the trainer's end, which makes the bucket."""

    def join(self, world_size: int) -> None:
        """Tells the trainer's end how many there are."""
        return

    def pass_on(self, size_bytes: int) -> None:
        """All ends call it at once. Afterwards each has the bucket's first bytes."""
        return

    def close(self) -> None:
        del self.bucket


class _SharedFile(End):
    def __init__(self, conduit: Conduit, host: str) -> None:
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


class _CudaIpc(End):
    def __init__(self, conduit: Conduit, host: str) -> None:
        self._is_ours, self.address = not conduit.address, conduit.address
        handle, _, their_scope = conduit.address.partition(" ")
        if not torch.cuda.is_available():
            raise BatonError("ipc needs a GPU at both ends; use shm")
        if self._is_ours:
            self.bucket = cuda_driver.allocate(conduit.size_bytes)
            self.address = f"{cuda_driver.export(self.bucket).hex()} {scope()}"
        elif their_scope == scope():
            self.bucket = cuda_driver.open_exported(bytes.fromhex(handle), conduit.size_bytes)
        else:
            raise BatonError(_ELSEWHERE)

    def close(self) -> None:
        if not self._is_ours:
            cuda_driver.close(self.bucket.data_ptr())
        super().close()


class _Broadcast(End):
    """A process group of its own, so that the trainer's groups are left alone."""

    def __init__(self, conduit: Conduit, host: str) -> None:
        self._kind, self._host = conduit.kind, host
        self._rank, self._world_size = conduit.rank, conduit.world_size
        device = "cuda" if conduit.kind is ConduitKind.NCCL else "cpu"
        self.bucket = torch.empty(conduit.size_bytes, dtype=torch.uint8, device=device)
        if conduit.address:
            name, _, port = conduit.address.rpartition(":")
            self.address = conduit.address
            self._store = backends.reach_store(name.strip("[]"), int(port), _TIMEOUT)
        else:
            self._store = backends.open_store(host, _TIMEOUT)
            self.address = with_port(host, self._store.port)

    def join(self, world_size: int) -> None:
        self._world_size = world_size

    def pass_on(self, size_bytes: int) -> None:
        backends.broadcast(self._group, self.bucket[:size_bytes])

    def close(self) -> None:
        if group := vars(self).pop("_group", None):
            group.shutdown()
        del self._store
        super().close()

    @cached_property
    def _group(self) -> backends.Backend:
        """Made at first use: it waits for all ends, and one may have refused the tensors."""
        gloo_host = self._host if self._kind is ConduitKind.GLOO else None
        return backends.connect(self._store, "weights", self._rank, self._world_size, gloo_host)


ENDS: dict[ConduitKind, type[End]] = {
    ConduitKind.SHM: _SharedFile,
    ConduitKind.IPC: _CudaIpc,
    ConduitKind.GLOO: _Broadcast,
    ConduitKind.NCCL: _Broadcast,
}
