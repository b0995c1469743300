"""Allocates the memory of a KV pool, in a form that every transport can reach."""

import mmap
import os
import secrets
import weakref
from pathlib import Path

import torch
from torch import Tensor

from baton.core.errors import BatonError
from baton.core.pool_spec import PoolSpec
from baton.core.settings import Device
from baton.core.units import gib
from baton.distributed import cuda_driver

STAMP_BYTES = 16


class Pool:
    """The bytes of one rank's KV pool, and the spec that describes their layout."""

    def __init__(self, spec: PoolSpec, data: Tensor) -> None:
        self.spec = spec
        self.data = data  # uint8, flat

    def rows(self, regions: range, offset: int, size: int) -> Tensor:
        """Returns a [regions, blocks, size] view of one byte range of every block.

        The regions must be a run, as `PoolSpec.is_run` defines it.
        """
        blocks, stride = self.spec.num_blocks, self.spec.region_strides[regions.start]
        shape, strides = (len(regions), blocks, size), (blocks * stride, stride, 1)
        return self.data.as_strided(shape, strides, self.spec.region_starts[regions.start] + offset)

    def block(self, block: int) -> Tensor:
        """Returns a host copy of one block's bytes in every region."""
        regions = enumerate(self.spec.regions)
        parts = [self.rows(range(i, i + 1), 0, p.block_bytes)[0, block] for i, p in regions]
        return torch.cat(parts).cpu()


class HostPool(Pool):
    """A pool in a memory-mapped file, which other processes on the host can map too.

    The file ends with a random stamp. A peer checks it, since the path may have been reused.
    """

    def __init__(self, spec: PoolSpec, folder: Path) -> None:
        if hasattr(os, "memfd_create"):
            # A memfd leaves no file behind, and a container's small /dev/shm does not limit it.
            descriptor = os.memfd_create("baton-kv")
            self.path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        else:
            self.path = folder / f"kv-{os.getpid()}"
            self.path.unlink(missing_ok=True)  # a peer may still map the previous pool
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, descriptor)
        self.stamp = secrets.token_bytes(STAMP_BYTES)
        os.pwrite(descriptor, self.stamp, spec.size_bytes)
        super().__init__(spec, map_file(descriptor, spec.size_bytes))


def map_file(descriptor: int, size_bytes: int) -> Tensor:
    """Maps a file as a uint8 tensor. The mapping lasts as long as the tensor and its views."""
    return torch.frombuffer(mmap.mmap(descriptor, size_bytes), dtype=torch.uint8)


def allocate(spec: PoolSpec, device: Device, folder: Path) -> Pool:
    """Allocates a pool on the device. Raises `BatonError` if there is too little memory."""
    try:
        if device is Device.CUDA:
            return Pool(spec, cuda_driver.allocate(spec.size_bytes))
        return HostPool(spec, folder)
    except OSError as error:
        raise BatonError(
            f"too little memory: a KV pool of {gib(spec.size_bytes)} could not be had ({error}); "
            "lower --gpu-memory-utilization or --num-gpu-blocks-override"
        ) from error
