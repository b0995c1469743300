"""Copies arrays to and from the device without waiting for the work that is queued there."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def stage_for_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Returns the array as a host tensor, pinned for a GPU: any other copy would synchronize."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return stage_for_device(array, device).to(device, non_blocking=True)


def copy_to_host(tensor: Tensor) -> Tensor:
    """Queues a copy that later work cannot change. Read it only after an event behind it."""
    return tensor.to("cpu", non_blocking=True, copy=True)
