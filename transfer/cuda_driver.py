"""The CUDA driver's IPC calls. torch's own sharing needs pickle, and ties two processes' lives."""

import ctypes
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from transfer.errors import TransferError

_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_byte * 64),)


def allocate(size_bytes: int) -> Tensor:
    """Not from torch: a handle opens a whole allocation, and no expandable segment at all."""
    pointer = ctypes.c_uint64()
    _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size_bytes))
    return _as_tensor(pointer, size_bytes)


def export(memory: Tensor) -> bytes:
    handle = _Handle()
    _call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(memory.data_ptr()))
    return bytes(handle)


def open_exported(data: bytes, size_bytes: int) -> Tensor:
    if len(data) != ctypes.sizeof(_Handle):
        raise TransferError(f"{len(data)} bytes are not a CUDA IPC handle")
    pointer, found_bytes = ctypes.c_uint64(), ctypes.c_size_t()
    handle = _Handle.from_buffer_copy(data)
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), handle, _LAZY_ENABLE_PEER_ACCESS)
    _call("cuMemGetAddressRange_v2", None, ctypes.byref(found_bytes), pointer)
    if found_bytes.value < size_bytes:
        close(pointer.value)
        raise TransferError("the handle is not the pool that was offered")
    return _as_tensor(pointer, size_bytes)


def close(pointer: int) -> None:
    _call("cuIpcCloseMemHandle", ctypes.c_uint64(pointer))


def _call(function: str, *arguments: Any) -> None:
    torch.cuda.current_stream().synchronize()  # also makes the context current on this thread
    library = ctypes.CDLL("libcuda.so.1")
    if status := getattr(library, function)(*arguments):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        raise TransferError(f"{function}: {(text.value or b'unknown error').decode()}")


def _as_tensor(pointer: ctypes.c_uint64, size_bytes: int) -> Tensor:
    array = {"shape": (size_bytes,), "typestr": "|u1", "data": (pointer.value, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array))
