"""The `shm` transport: pools in host memory that processes on one host map."""

import mmap
import os
import secrets
from pathlib import Path

import torch
from torch import Tensor

from transfer.transport import Channel, MappedChannel, TransferError, Transport

# The file ends with a random stamp: a path with a pid in it may name something else by now.
_STAMP_BYTES = 16


class ShmTransport(Transport):
    name = "shm"

    def __init__(self, shape: torch.Size, folder: Path) -> None:
        if hasattr(os, "memfd_create"):
            # It has no name to leave behind, and a container's small /dev/shm does not limit it.
            descriptor = os.memfd_create("baton-kv")
            path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        else:
            path = folder / "kv"
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        stamp = secrets.token_bytes(_STAMP_BYTES)
        os.pwrite(descriptor, stamp, shape.numel())
        self.pool = _map(descriptor, shape)
        self.address = stamp + bytes(path)

    def open(self, address: bytes, num_blocks: int) -> Channel:
        layers, _, block_bytes = self.pool.shape
        shape = torch.Size((layers, num_blocks, block_bytes))
        stamp, path = address[:_STAMP_BYTES], os.fsdecode(address[_STAMP_BYTES:])
        try:
            with open(path, "r+b") as file:
                if os.pread(file.fileno(), _STAMP_BYTES, shape.numel()) != stamp:
                    raise TransferError(f"{path} is not the pool that was offered")
                target = _map(file.fileno(), shape)
        except (OSError, ValueError) as error:
            raise TransferError(f"cannot map the peer's pool: {error}") from error
        return MappedChannel(self.pool, target, unmap=lambda: None)  # it goes with its tensor


def _map(descriptor: int, shape: torch.Size) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, shape.numel()), dtype=torch.uint8).view(shape)
