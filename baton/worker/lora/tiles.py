"""Sorts the rows of a batch into tiles of one adapter each, as int32 inputs of a step."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.core.units import ceil_div
from baton.kernels.lora_types import (
    LARGE_TILE_ROWS,
    SMALL_TILE_ROWS,
    LoraBatch,
    LoraSlots,
    max_tiles,
)

_MAX_SMALL_BATCH = 256  # rows, up to which an adapter seldom has enough for a large tile
_ALIGNMENT = 4  # in int32. Triton would compile again for a pointer off 16 bytes


class TileLayout(NamedTuple):
    """Where the tensors of a `LoraBatch` lie in one array. It fits any choice of slots."""

    row_groups: slice
    tile_groups: slice
    tile_rows: slice
    rows_in_tile: int

    @property
    def size(self) -> int:
        return int(self.tile_rows.stop)

    def pack(self, slots: NDArray[np.int32]) -> NDArray[np.int32]:
        """Returns the array, given the slots of the first rows. Any other row is padding."""
        packed = np.full(self.size, -1, np.int32)
        row_groups = packed[self.row_groups]
        row_groups[: len(slots)] = slots
        counts = np.bincount(row_groups + 1)  # the rows with no adapter are the first group
        tiles = -(-counts // self.rows_in_tile)
        gaps = tiles * self.rows_in_tile - counts
        places = np.arange(len(row_groups)) + (gaps.cumsum() - gaps).repeat(counts)
        packed[self.tile_rows][places] = row_groups.argsort(kind="stable")
        packed[self.tile_groups][: tiles.sum()] = np.arange(-1, len(counts) - 1).repeat(tiles)
        return packed

    def view(self, packed: Tensor, slots: LoraSlots, adapts_experts: bool = False) -> LoraBatch:
        tile_rows = packed[self.tile_rows].view(-1, self.rows_in_tile)
        groups = packed[self.row_groups], packed[self.tile_groups]
        return LoraBatch(slots, *groups, tile_rows, adapts_experts)


@lru_cache(256)
def tile_layout(rows: int, num_slots: int) -> TileLayout:
    rows_in_tile = SMALL_TILE_ROWS if rows <= _MAX_SMALL_BATCH else LARGE_TILE_ROWS
    tiles = max_tiles(rows, num_slots + 1, rows_in_tile)
    groups_start = ceil_div(rows, _ALIGNMENT) * _ALIGNMENT
    rows_start = groups_start + ceil_div(tiles, _ALIGNMENT) * _ALIGNMENT
    return TileLayout(
        slice(0, rows),
        slice(groups_start, groups_start + tiles),
        slice(rows_start, rows_start + tiles * rows_in_tile),
        rows_in_tile,
    )
