"""How a layer declares the weights that a LoRA adapter may change, and its rank's part of each.

A rank that has some of a weight's outputs takes those rows of B and all of A. One that has some of
its inputs takes those columns of A and all of B, and its update joins the layer's own all-reduce.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from baton.core.units import ceil_div
from baton.kernels.lora import add_lora as add_lora  # for layers that transformers computes
from baton.kernels.lora_types import ENTRY_FIELDS as ENTRY_FIELDS
from baton.kernels.lora_types import FACTOR_ALIGNMENT
from baton.kernels.lora_types import LoraBatch as LoraBatch
from baton.kernels.lora_types import LoraLayer as LoraLayer
from baton.layers.weight_loader import ShardRange


class EntryShape(NamedTuple):
    """The sizes of one projection on this rank."""

    matrices: int
    inputs: int
    outputs: int

    def factor_elements(self, rank: int) -> list[int]:
        """Returns the space that A and B take in a slot."""
        sizes = (self.matrices * rank * size for size in (self.inputs, self.outputs))
        return [ceil_div(size, FACTOR_ALIGNMENT) * FACTOR_ALIGNMENT for size in sizes]


class LoraEntries:
    """Numbers the projections of a model, each of which has an entry in every slot's table."""

    def __init__(self) -> None:
        self.shapes: list[EntryShape] = []

    def add(
        self, inputs: int, *output_sizes: int, matrices: int = 1, follows_linear: bool = False
    ) -> LoraLayer:
        layer = LoraLayer(len(self.shapes), matrices, inputs, output_sizes, follows_linear)
        self.shapes += [EntryShape(matrices, inputs, outputs) for outputs in output_sizes]
        return layer

    def slot_elements(self, max_rank: int) -> int:
        """Returns the size of the largest adapter, which has that rank in every entry."""
        return sum(sum(shape.factor_elements(max_rank)) for shape in self.shapes)


class LoraPiece(NamedTuple):
    """The factors of some adjacent matrices of one entry."""

    entry: int
    a: Tensor  # [matrices, rank, inputs]
    b: Tensor  # [matrices, rank, outputs]
    first_matrix: int = 0


class LoraTarget(NamedTuple):
    """A weight of transformers' model that an adapter may change."""

    shape: tuple[int, int, int]  # matrices, outputs and inputs, over all ranks
    # Given the whole A and B in the form of a `LoraPiece`, returns this rank's pieces.
    split: Callable[[Tensor, Tensor], Iterable[LoraPiece]]
    is_embedding: bool = False
    is_routed: bool = False  # it belongs to routed experts
    is_transposed: bool = False  # transformers stacks it as [experts, inputs, outputs]

    @classmethod
    def of_matrix(
        cls, entry: int, outputs: ShardRange, inputs: ShardRange, matrix: int = 0
    ) -> "LoraTarget":
        """Returns the target for one matrix, of which this rank has these ranges."""
        return cls(
            (1, outputs.full_size, inputs.full_size),
            lambda a, b: [LoraPiece(entry, local(a, inputs), local(b, outputs), matrix)],
        )


NamedTargets = Iterator[tuple[str, LoraTarget]]


@runtime_checkable
class TakesLora(Protocol):
    """A layer that adds the updates of the adapters in its batch, once it has entries."""

    def enable_lora(self, path: str, entries: LoraEntries) -> NamedTargets:
        """Adds the entries of the module at `path`, and yields its targets by weight name."""


def local(factor: Tensor, indices: ShardRange, dim: int = -1) -> Tensor:
    """Returns this rank's part of a factor."""
    return factor.narrow(dim, indices.local.start, indices.size)
