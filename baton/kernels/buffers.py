"""Shows CPU tensors to `baton._native`, which takes buffers."""

from typing import Any, overload

import torch
from numpy.typing import NDArray
from torch import Tensor


@overload
def buffer(tensor: Tensor) -> NDArray[Any]: ...
@overload
def buffer(tensor: Tensor | None) -> NDArray[Any] | None: ...
def buffer(tensor: Tensor | None) -> NDArray[Any] | None:
    """The same memory. NumPy has no bfloat16, so that goes as int16."""
    if tensor is None:
        return None
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
