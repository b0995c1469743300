"""The operands of a LoRA update: the adapters on the device, and the rows that use each."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

FACTOR_ALIGNMENT = 16  # in elements, of each factor's place in a slot
ENTRY_FIELDS = 3
SMALL_TILE_ROWS, LARGE_TILE_ROWS = 16, 64


class LoraSlots(NamedTuple):
    """The adapters on a device. Each fills the start of its slot, with only its own ranks.

    Every projection that an adapter may change has an *entry* in the table: where its A and its B
    start in the slot, and their rank, which is 0 if the adapter leaves it as it is. A is
    [matrices, rank, inputs]. B is transposed and scaled: [matrices, rank, outputs].
    """

    weights: Tensor  # [slots, elements], in the model's dtype
    table: Tensor  # [slots, entries, ENTRY_FIELDS] int64
    max_rank: int


class LoraLayer(NamedTuple):
    """One layer's projections on this rank, which have adjacent entries and adjacent outputs."""

    first_entry: int
    matrices: int  # of a projection: one, or one for each expert or head
    inputs: int
    output_sizes: tuple[int, ...]  # of each projection
    # The update is queued right behind the layer's own `linear`, so a GPU may run the two at once.
    follows_linear: bool = False


@dataclass(frozen=True, slots=True)
class LoraBatch:
    """Says which adapter each row of a layer's output uses. All its own tensors are int32.

    A row is a token, or a token and one of its top-k experts. Its *group* is
    slot * experts + expert, or -1 if it has no adapter. A *tile* is some rows of one group.
    """

    slots: LoraSlots
    row_groups: Tensor  # [rows]
    tile_groups: Tensor  # [tiles]
    tile_rows: Tensor  # [tiles, rows in a tile], padded with -1. Some tiles may be empty
    adapts_experts: bool = False  # whether any of the adapters may change routed experts
    experts: int = 1
    first_row: int = 0  # is subtracted from `tile_rows`

    def narrow(self, start: int, length: int) -> "LoraBatch":
        """Returns the batch of only these rows."""
        row_groups = self.row_groups[start : start + length]
        return replace(self, row_groups=row_groups, first_row=self.first_row + start)


def max_tiles(rows: int, groups: int, tile_rows: int) -> int:
    """Returns the most tiles that `rows` take, if only the last tile of a group is not full."""
    return min(rows, (rows + groups * (tile_rows - 1)) // tile_rows)
