"""A linear layer for checkpoints that store several projections in the rows of one tensor."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from baton.layers.linear import MergedLinear
from baton.layers.lora import LoraEntries, LoraPiece, LoraTarget, NamedTargets, local
from baton.layers.quantization.registry import QuantMethodSelector
from baton.layers.weight_loader import NamedLoaders, ShardRange, WeightLoader


class Section(NamedTuple):
    """Adjacent outputs of a `FusedLinear`, which are these rows of one stored module."""

    module: str
    rows: Sequence[range]

    @property
    def size(self) -> int:
        return sum(map(len, self.rows))


def rows_of(units: range, unit_size: int = 1, offset: int = 0) -> range:
    """Returns the rows of some units, such as heads, of a projection that starts at `offset`."""
    return range(offset + units.start * unit_size, offset + units.stop * unit_size)


class FusedLinear(MergedLinear):
    """A `MergedLinear` whose outputs are any rows of the stored modules, in any order.

    So a rank can take its heads of each projection in a stored tensor, and projections whose
    heads alternate there come out apart. The sections of one module must be adjacent, and in the
    order of `stored_sizes`.
    """

    def __init__(
        self,
        input_size: int,
        stored_sizes: Mapping[str, int],
        sections: Sequence[Section],
        bias: bool = False,
    ) -> None:
        super().__init__(input_size, stored_sizes, bias)
        self.select(sections)

    def select(self, sections: Sequence[Section]) -> None:
        """Makes it compute these sections, which are this rank's."""
        self._sections = sections
        sizes = (
            sum(s.size for s in sections if s.module == name) for name in self._outputs_by_name
        )
        self.shard_projections([range(size) for size in sizes])

    def quantize(self, selector: QuantMethodSelector, path: str) -> None:
        # FP8 checkpoints leave a recurrent layer's small projections unquantized.
        self.quant_method = selector.for_linear(self._projections(path), splits_fp8=True)
        self._create_weights()

    def weight_loaders(self, path: str) -> NamedLoaders:
        for name, module in zip(self._projections(path), self._outputs_by_name, strict=True):
            weights, biases = list[WeightLoader](), list[WeightLoader]()
            for own, stored in self._runs(module):
                ranges = stored, self.inputs
                weights.append(self.quant_method.weight_loader(self, "weight", (own,), ranges))
                if self.bias is not None:
                    biases.append(WeightLoader.into(self.bias[own], stored))
            yield f"{name}.weight", _joined(weights)
            if biases:
                yield f"{name}.bias", _joined(biases)

    def enable_lora(self, path: str, entries: LoraEntries) -> NamedTargets:
        """Each section has an entry. Those of one module have the same A."""
        sizes = (section.size for section in self._sections)
        self.lora = entries.add(self.inputs.size, *sizes, follows_linear=True)
        numbered = list(enumerate(self._sections, self.lora.first_entry))
        modules = self._outputs_by_name.items()
        for name, (module, outputs) in zip(self._projections(path), modules, strict=True):
            own = [(entry, section) for entry, section in numbered if section.module == module]
            shape = 1, outputs.full_size, self.inputs.full_size
            yield f"{name}.weight", LoraTarget(shape, partial(self._split_lora, own))

    def _split_lora(
        self, sections: list[tuple[int, Section]], a: Tensor, b: Tensor
    ) -> Iterator[LoraPiece]:
        for entry, section in sections:
            columns = [b[..., rows.start : rows.stop] for rows in section.rows]
            yield LoraPiece(entry, local(a, self.inputs), torch.cat(columns, -1))

    def _runs(self, module: str) -> Iterator[tuple[slice, ShardRange]]:
        """Yields each run of rows that is adjacent both here and in the stored module."""
        start, full_size = 0, self._outputs_by_name[module].full_size
        for section in self._sections:
            for rows in _merge_adjacent(section.rows):
                if section.module == module:
                    yield slice(start, start + len(rows)), ShardRange(rows, full_size)
                start += len(rows)


def _merge_adjacent(ranges: Sequence[range]) -> list[range]:
    """Joins each range that starts where the previous one stops."""
    joined: list[range] = []
    for each in ranges:
        is_adjacent = joined and joined[-1].stop == each.start
        joined.append(range(joined.pop().start, each.stop) if is_adjacent else each)
    return joined


def _joined(loaders: Sequence[WeightLoader]) -> WeightLoader:
    return WeightLoader(loaders[0].shape, tuple(part for each in loaders for part in each.parts))
