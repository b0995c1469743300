"""Allocates pinned host memory of an exact size. torch's allocator rounds up to a power of two."""

import mmap

import torch
from torch import Tensor

from baton.core.errors import BatonError
from baton.core.units import gib


class _Mapping(mmap.mmap):
    """A mapping that unpins itself when it is freed."""

    pinned_at = 0

    def __del__(self) -> None:
        if self.pinned_at:  # else CUDA would refuse to pin the next mapping at this address
            torch.cuda.cudart().cudaHostUnregister(self.pinned_at)


def allocate_pinned(size_bytes: int, for_gpu: bool, remedy: str, descriptor: int = -1) -> Tensor:
    """Returns a uint8 tensor, which is freed with its last view. It is pinned only `for_gpu`.

    `remedy` tells the user what to do if there is too little memory. With a `descriptor`, the
    tensor is that shared memory.
    """
    if not size_bytes:
        return torch.empty(0, dtype=torch.uint8)
    flags = mmap.MAP_PRIVATE if descriptor < 0 else mmap.MAP_SHARED
    try:
        mapping = _Mapping(descriptor, size_bytes, flags)
    except (OSError, OverflowError) as error:
        raise BatonError(f"too little host memory for {gib(size_bytes)}; {remedy}") from error
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    if for_gpu:
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size_bytes, 0)):
            raise BatonError(f"cannot pin {gib(size_bytes)} of host memory; {remedy}")
        mapping.pinned_at = memory.data_ptr()
    return memory
