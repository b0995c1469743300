"""Copies scattered KV blocks from one pool to another."""

from torch import Tensor

from baton import _native


def copy_blocks(source: Tensor, target: Tensor, sources: Tensor, targets: Tensor) -> None:
    """`target[:, targets] = source[:, sources]`, between uint8 views [planes, blocks, size].

    On a GPU it is one kernel on the current stream, and either side may be on another card or in
    pinned host memory.
    """
    if sources.is_cuda:
        from baton.kernels.cuda import blocks

        blocks.copy_blocks(source, target, sources, targets)
    else:
        _native.copy_blocks(source.numpy(), target.numpy(), sources.numpy(), targets.numpy())
