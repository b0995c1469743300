"""Shows CPU tensors to `baton._native`, which takes their memory as DLPack capsules."""

from torch import Tensor
from torch.utils.dlpack import to_dlpack

buffer = to_dlpack


def optional_buffer(tensor: Tensor | None) -> object | None:
    return None if tensor is None else buffer(tensor)
