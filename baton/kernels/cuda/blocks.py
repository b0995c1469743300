"""The scatter kernel of `baton.kernels.blocks`."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

_TILE_BYTES = 16 << 10


@triton.jit(do_not_specialize_on_alignment=["sources", "targets"])
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    source_plane_stride: tl.tensor,
    source_block_stride: tl.tensor,
    target_plane_stride: tl.tensor,
    target_block_stride: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(SIZE, TILE)
    index, plane = tl.program_id(0) // tiles, tl.program_id(1).to(tl.int64)
    at = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    source += (
        plane * source_plane_stride + tl.load(sources + index).to(tl.int64) * source_block_stride
    )
    target += (
        plane * target_plane_stride + tl.load(targets + index).to(tl.int64) * target_block_stride
    )
    tl.store(target + at, tl.load(source + at, at < SIZE), at < SIZE)


def prepare_copy(
    source: Tensor, target: Tensor, sources: Tensor, targets: Tensor
) -> Callable[[int], None]:
    planes, _, size = source.shape
    tile = min(_TILE_BYTES, triton.next_power_of_2(size))
    tiles, strides = triton.cdiv(size, tile), (*source.stride()[:2], *target.stride()[:2])
    arguments = source, target, sources, targets, *strides, size, tile
    # The interpreter compiles nothing.
    kernel = _copy.warmup(*arguments, grid=(1,), num_warps=8) or _copy
    return lambda count: kernel[count * tiles, planes, 1](*arguments)
