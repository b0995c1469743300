"""The scatter kernel of `baton.kernels.block_copy`."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

_TILE_BYTES = 16 << 10
_SLOW_PROGRAMS = 32  # their tiles are several times what PCIe has in flight


@triton.jit(
    do_not_specialize=["count", "planes"], do_not_specialize_on_alignment=["sources", "targets"]
)
def _copy(
    count: tl.tensor,
    planes: tl.tensor,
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
    for tile in range(tl.program_id(0), planes * count * tiles, tl.num_programs(0)):
        plane, index = tl.cast(tile // tiles // count, tl.int64), tile // tiles % count
        at = tile % tiles * TILE + tl.arange(0, TILE)
        here = (
            plane * source_plane_stride
            + tl.load(sources + index).to(tl.int64) * source_block_stride
        )
        there = (
            plane * target_plane_stride
            + tl.load(targets + index).to(tl.int64) * target_block_stride
        )
        tl.store(target + there + at, tl.load(source + here + at, at < SIZE), at < SIZE)


def prepare_copy(
    source: Tensor, target: Tensor, sources: Tensor, targets: Tensor, throttled: bool = False
) -> Callable[[int], None]:
    planes, _, size = source.shape
    tile = min(_TILE_BYTES, triton.next_power_of_2(size))
    tiles, strides = triton.cdiv(size, tile), (*source.stride()[:2], *target.stride()[:2])
    arguments = planes, source, target, sources, targets, *strides, size, tile
    # The interpreter compiles nothing.
    kernel = _copy.warmup(0, *arguments, grid=(1,), num_warps=8) or _copy

    def copy(count: int) -> None:
        kernel[_SLOW_PROGRAMS if throttled else planes * count * tiles, 1, 1](count, *arguments)

    return copy
