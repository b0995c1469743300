"""Copies scattered KV blocks from one pool to another."""

from collections.abc import Callable

from torch import Tensor

from baton import _native

BlockCopy = Callable[[int], None]
"""Copies the blocks that the first so many ids name, as they stand when it is called."""


def prepare_copy(
    source: Tensor, target: Tensor, sources: Tensor, targets: Tensor, throttled: bool = False
) -> BlockCopy:
    """`target[:, targets] = source[:, sources]`, between uint8 views [planes, blocks, size].

    On a GPU it is one kernel on the current stream, and either side may be on another card or in
    pinned host memory. Whoever keeps the result launches it in a fraction of the time. One that
    `throttled`, as over PCIe, leaves most of the GPU to other kernels.
    """
    if sources.is_cuda:
        from baton.kernels.cuda import block_copy

        return block_copy.prepare_copy(source, target, sources, targets, throttled)
    pools, ids = (source.numpy(), target.numpy()), (sources.numpy(), targets.numpy())
    return lambda count: _native.copy_blocks(*pools, ids[0][:count], ids[1][:count])


def copy_blocks(source: Tensor, target: Tensor, sources: Tensor, targets: Tensor) -> None:
    prepare_copy(source, target, sources, targets)(len(sources))
