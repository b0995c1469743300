"""The `ipc` transport: pools in GPU memory that processes on one host open by CUDA IPC."""

import ctypes
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from baton.core.errors import BatonError
from baton.core.units import gib
from transfer.transport import Channel, MappedChannel, TransferError, Transport

_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_byte * 64),)


def _driver(function: str, *arguments: Any) -> None:
    """Calls the CUDA driver. torch's own sharing needs pickle, and ties both processes' lives."""
    library = ctypes.CDLL("libcuda.so.1")
    if status := getattr(library, function)(*arguments):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        raise TransferError(f"{function}: {(text.value or b'unknown error').decode()}")


class IpcTransport(Transport):
    name = "ipc"

    def __init__(self, shape: torch.Size, folder: Path) -> None:
        # Not from torch's allocator: a handle opens a whole allocation, and cannot open an
        # expandable segment at all.
        pointer, handle = ctypes.c_uint64(), _Handle()
        torch.cuda.synchronize()  # makes the context current
        try:
            _driver("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(shape.numel()))
            _driver("cuIpcGetMemHandle", ctypes.byref(handle), pointer)
        except TransferError as error:
            raise BatonError(
                f"cannot share a KV pool of {gib(shape.numel())} on the GPU ({error}); "
                "if memory is short, lower --gpu-memory-utilization"
            ) from error
        self.pool = _as_tensor(pointer, shape)
        self.address = bytes(handle)
        # Compile the copy now, on a block that nothing uses yet.
        MappedChannel(self.pool, self.pool, unmap=lambda: None).plan([0], [0])(0)

    def open(self, address: bytes, num_blocks: int) -> Channel:
        if len(address) != ctypes.sizeof(_Handle):
            raise TransferError(f"{len(address)} bytes are not a CUDA IPC handle")
        pointer, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(address)
        torch.cuda.current_stream().synchronize()
        _driver("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), handle, _LAZY_ENABLE_PEER_ACCESS)
        layers, _, block_bytes = self.pool.shape
        target = _as_tensor(pointer, torch.Size((layers, num_blocks, block_bytes)))
        return MappedChannel(self.pool, target, lambda: _driver("cuIpcCloseMemHandle", pointer))


def _as_tensor(pointer: ctypes.c_uint64, shape: torch.Size) -> Tensor:
    array = {"shape": tuple(shape), "typestr": "|u1", "data": (pointer.value, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array))
