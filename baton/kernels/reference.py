"""Switches every operation to its torch reference, so that a whole model can run on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_USE_REFERENCE = ContextVar("use_reference", default=False)


def uses_reference() -> bool:
    return _USE_REFERENCE.get()


@contextmanager
def reference_kernels() -> Iterator[None]:
    """Makes the calling thread use the references, on any device.

    Some references read tensors on the host, so they cannot be captured in a CUDA graph.
    """
    token = _USE_REFERENCE.set(True)
    try:
        yield
    finally:
        _USE_REFERENCE.reset(token)


def upcast(x: Tensor) -> Tensor:
    """Returns `x` in the dtype that references compute in: float32, or float64 if it has that."""
    return x if x.dtype is torch.float64 else x.float()
