"""Copies scattered KV blocks from one pool to another."""

from collections.abc import Callable

from torch import Tensor

from baton import _native
from baton.kernels.reference import uses_reference

BlockCopy = Callable[[int], None]
"""Given n, copies the blocks that the first n source and target ids name when it is called."""


def prepare_copy(
    source: Tensor, target: Tensor, sources: Tensor, targets: Tensor, throttled: bool = False
) -> BlockCopy:
    """Returns a function that does `target[:, targets] = source[:, sources]`.

    The pools are uint8 views [layers, blocks, bytes]. On a GPU the copy is one kernel on the
    current stream, and either pool may be on another GPU or in pinned host memory. Calling the
    result again is much cheaper than preparing it. A `throttled` copy leaves most of the GPU to
    other kernels, which suits a copy over PCIe.
    """
    if uses_reference():
        return lambda n: copy_blocks_reference(source, target, sources[:n], targets[:n])
    if sources.is_cuda:
        from baton.kernels.cuda import block_copy

        return block_copy.prepare_copy(source, target, sources, targets, throttled)
    pools, source_ids, target_ids = (
        (source.numpy(), target.numpy()),
        sources.numpy(),
        targets.numpy(),
    )
    return lambda n: _native.copy_blocks(*pools, source_ids[:n], target_ids[:n])


def copy_blocks(source: Tensor, target: Tensor, sources: Tensor, targets: Tensor) -> None:
    prepare_copy(source, target, sources, targets)(len(sources))


def copy_blocks_reference(source: Tensor, target: Tensor, sources: Tensor, targets: Tensor) -> None:
    target[:, targets.to(target.device)] = source[:, sources.to(source.device)].to(target.device)
