"""Shares GPU memory between processes with the CUDA driver's IPC calls.

torch's own sharing needs pickle, and ties the lifetimes of the two processes together.
"""

import ctypes
import weakref
from itertools import permutations
from typing import Any
from uuid import UUID

import torch
from torch import Tensor

_LAZY_ENABLE_PEER_ACCESS = 1
_UUID_BYTES = 16


class DriverError(OSError):
    """A call to the CUDA driver failed."""


class _DeviceMemory:
    """Lets torch wrap a device pointer. The tensor and its views keep this object alive."""

    def __init__(self, pointer: ctypes.c_uint64, size_bytes: int) -> None:
        array = {"shape": (size_bytes,), "typestr": "|u1", "data": (pointer.value, False)}
        self.__cuda_array_interface__ = array | {"version": 2}


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_byte * 64),)


def allocate(size_bytes: int) -> Tensor:
    """Allocates GPU memory that can be exported, as a uint8 tensor.

    It bypasses torch's allocator: an IPC handle opens a whole allocation, and cannot open an
    expandable segment.
    """
    pointer = ctypes.c_uint64()
    _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size_bytes))
    memory = _DeviceMemory(pointer, size_bytes)
    weakref.finalize(memory, _call, "cuMemFree_v2", pointer).atexit = False
    return torch.as_tensor(memory)


def export(memory: Tensor) -> bytes:
    """Returns the UUID of the memory's GPU, followed by its IPC handle."""
    handle = _IpcHandle()
    _call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(memory.data_ptr()))
    return _uuid(memory.device.index) + bytes(handle)


def open_exported(data: bytes, size_bytes: int) -> Tensor:
    """Maps memory that another process exported. The caller must `close` it."""
    if len(data) != _UUID_BYTES + ctypes.sizeof(_IpcHandle):
        raise DriverError(f"{len(data)} bytes are not a CUDA IPC handle")
    _require_peer_access(data[:_UUID_BYTES])
    pointer, found_bytes = ctypes.c_uint64(), ctypes.c_size_t()
    handle = _IpcHandle.from_buffer_copy(data, _UUID_BYTES)
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), handle, _LAZY_ENABLE_PEER_ACCESS)
    _call("cuMemGetAddressRange_v2", None, ctypes.byref(found_bytes), pointer)
    if found_bytes.value < size_bytes:
        close(pointer.value)
        raise DriverError("the handle is not the memory that was offered")
    return torch.as_tensor(_DeviceMemory(pointer, size_bytes))


def close(pointer: int) -> None:
    """Unmaps memory that `open_exported` mapped."""
    _call("cuIpcCloseMemHandle", ctypes.c_uint64(pointer))


def pairs_without_peer_access() -> list[tuple[int, int]]:
    """Returns each (source, target) pair of visible GPUs where source cannot write to target."""
    pairs = permutations(range(torch.cuda.device_count()), 2)
    return [pair for pair in pairs if not torch.cuda.can_device_access_peer(*pair)]


def _require_peer_access(owner_uuid: bytes) -> None:
    """Raises if the current GPU cannot access the owner's memory.

    A kernel that touches such memory breaks its process's CUDA context. If the owner is not visible
    to this process, only the driver's refusal to open the handle can tell.
    """
    own = torch.cuda.current_device()
    for index in range(torch.cuda.device_count()):
        is_owner = index != own and _uuid(index) == owner_uuid
        if is_owner and not torch.cuda.can_device_access_peer(own, index):
            raise DriverError(
                f"GPU-{UUID(bytes=_uuid(own))} has no peer access to GPU-{UUID(bytes=owner_uuid)}"
            )


def _uuid(index: int) -> bytes:
    return UUID(str(torch.cuda.get_device_properties(index).uuid)).bytes


def _call(function: str, *arguments: Any) -> None:
    torch.cuda.current_stream().synchronize()  # also makes the context current on this thread
    library = ctypes.CDLL("libcuda.so.1")
    if status := getattr(library, function)(*arguments):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        raise DriverError(f"{function}: {(text.value or b'unknown error').decode()}")
