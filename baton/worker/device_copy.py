"""Takes arrays to the device without waiting for the work that is queued there."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def stage(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy from other than pinned memory would wait."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return stage(array, device).to(device, non_blocking=True)
