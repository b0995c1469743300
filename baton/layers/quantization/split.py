"""The method for a merged layer whose projections cannot share one matrix."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from baton.kernels.fp8_types import Activations
from baton.kernels.layer_options import ExpertOptions
from baton.kernels.metadata import TopK
from baton.layers.quantization.base import QuantMethod
from baton.layers.weight_loader import NamedLoaders, ShardedModule, ShardRange, WeightLoader


class Part(NamedTuple):
    """Adjacent rows of a merged layer that have one method."""

    method: QuantMethod
    rows: range


class SplitMethod(QuantMethod):
    """Multiplies each part on its own, and joins the results.

    The parameters of each are in a module of the layer's `parts`.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    def create_weight(
        self, layer: nn.Module, name: str, leading_shape: tuple[int, ...], inputs: ShardRange
    ) -> None:
        layer.register_parameter(name, None)
        layer.parts = nn.ModuleList(_PartWeights() for _ in self._parts)
        for (method, rows), module in self._with_modules(layer):
            method.create_weight(module, name, (len(rows),), inputs)

    def count_elements(self, layer: nn.Module, name: str) -> dict[torch.dtype, int]:
        counts = Counter[torch.dtype]()
        for part, module in self._with_modules(layer):
            counts.update(part.method.count_elements(module, name))
        return counts

    def weight_loader(
        self,
        layer: nn.Module,
        name: str,
        index: tuple[int | slice, ...],
        ranges: tuple[ShardRange, ...],
    ) -> WeightLoader:
        wanted = cast(slice, index[0])
        (method, rows), module = next(
            each for each in self._with_modules(layer) if wanted.start in each[0].rows
        )
        own = slice(wanted.start - rows.start, wanted.stop - rows.start)
        return method.weight_loader(module, name, (own,), ranges)

    def apply(self, layer: nn.Module, x: Activations, bias: Tensor | None) -> Tensor:
        outputs = [
            method.apply(module, x, None if bias is None else bias[rows.start : rows.stop])
            for (method, rows), module in self._with_modules(layer)
        ]
        return torch.cat(outputs, 1)

    def apply_experts(
        self, layer: nn.Module, x: Tensor, topk: TopK, shared: Tensor | None, options: ExpertOptions
    ) -> Tensor:
        raise TypeError("experts are never split")

    def apply_pairs(
        self, layer: nn.Module, name: str, x: Tensor, topk: TopK, biases: Tensor | None
    ) -> Tensor:
        raise TypeError("experts are never split")

    def _with_modules(self, layer: nn.Module) -> Iterator[tuple[Part, nn.Module]]:
        return zip(self._parts, cast(nn.ModuleList, layer.parts), strict=True)


class _PartWeights(ShardedModule):
    """Holds a part's parameters, which its layer's loaders fill."""

    def weight_loaders(self, path: str) -> NamedLoaders:
        yield from ()
