"""The Triton kernel of `baton.kernels.block_copy`."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

_TILE_BYTES = 16 << 10
_THROTTLED_PROGRAMS = 32  # together, their tiles are several times what PCIe has in flight


@triton.jit(
    do_not_specialize=["count", "layers"], do_not_specialize_on_alignment=["sources", "targets"]
)
def _copy_blocks(
    count: tl.tensor,
    layers: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    source_layer_stride: tl.tensor,
    source_block_stride: tl.tensor,
    target_layer_stride: tl.tensor,
    target_block_stride: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(SIZE, TILE)
    for tile in range(tl.program_id(0), layers * count * tiles, tl.num_programs(0)):
        layer, index = tl.cast(tile // tiles // count, tl.int64), tile // tiles % count
        at = tile % tiles * TILE + tl.arange(0, TILE)
        source_offset = (
            layer * source_layer_stride
            + tl.load(sources + index).to(tl.int64) * source_block_stride
        )
        target_offset = (
            layer * target_layer_stride
            + tl.load(targets + index).to(tl.int64) * target_block_stride
        )
        tl.store(
            target + target_offset + at, tl.load(source + source_offset + at, at < SIZE), at < SIZE
        )


def prepare_copy(
    source: Tensor, target: Tensor, sources: Tensor, targets: Tensor, throttled: bool = False
) -> Callable[[int], None]:
    layers, _, size = source.shape
    tile = min(_TILE_BYTES, triton.next_power_of_2(size))
    tiles, strides = triton.cdiv(size, tile), (*source.stride()[:2], *target.stride()[:2])
    arguments = layers, source, target, sources, targets, *strides, size, tile
    # Under Triton's interpreter, `warmup` returns None.
    kernel = _copy_blocks.warmup(0, *arguments, grid=(1,), num_warps=8) or _copy_blocks

    def copy(count: int) -> None:
        kernel[_THROTTLED_PROGRAMS if throttled else layers * count * tiles, 1, 1](
            count, *arguments
        )

    return copy
