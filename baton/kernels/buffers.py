"""Passes CPU tensors to `baton._native`, which takes their memory as DLPack capsules."""

import torch
from torch import Tensor

buffer = torch.to_dlpack  # type: ignore[attr-defined]


def optional_buffer(tensor: Tensor | None) -> object | None:
    return None if tensor is None else buffer(tensor)
