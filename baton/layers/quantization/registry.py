"""Selects the `QuantMethod` for a layer, from the formats of the modules that it merges."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from baton.checkpoint.quantization.formats import Fp8Format, PackedFormat, WeightFormat
from baton.checkpoint.quantization.scheme import QuantScheme
from baton.layers.quantization.base import QuantMethod
from baton.layers.quantization.fp8 import Fp8Method
from baton.layers.quantization.packed import PackedMethod
from baton.layers.quantization.split import Part, SplitMethod
from baton.layers.quantization.unquantized import UNQUANTIZED
from baton.layers.weight_loader import ShardRange


class ModuleFormat(NamedTuple):
    """How one module of a checkpoint is stored. Modules that are equal in this can be merged."""

    format: WeightFormat | None
    order_digest: int = 0  # of its activation order, if it has one and the files are there


@dataclass(frozen=True)
class QuantMethodSelector:
    """Knows the format of each module of one model, by its path."""

    scheme: QuantScheme
    renames: tuple[tuple[str, str], ...] = ()  # the model's `weight_renames`
    # What the files hold packed, if that is known. Few configs list all that they leave out.
    packed: Mapping[str, ModuleFormat] | None = None

    def for_linear(
        self, projections: Mapping[str, ShardRange], splits_fp8: bool = False
    ) -> QuantMethod:
        """Returns the method for a layer, given this rank's outputs of each module in it.

        With `splits_fp8`, modules in FP8 stay in FP8 even if others are unquantized.
        """
        modules = {path: self._format_of(path) for path in projections}
        formats = [each.format for each in modules.values()]
        if not (splits_fp8 or any(isinstance(each, PackedFormat) for each in formats)):
            return _fp8_or_unquantized(formats)
        parts, start = list[Part](), 0
        for (stored, _), paths in groupby(modules, modules.__getitem__):
            rows = range(start, start := start + sum(projections[path].size for path in paths))
            if isinstance(stored, PackedFormat):
                parts.append(Part(PackedMethod({"weight": stored}), rows))
            else:
                parts.append(Part(_fp8_or_unquantized([stored]), rows))
        return SplitMethod(parts) if parts[1:] else parts[0].method

    def for_experts(self, projections: Iterable[tuple[str, str, int]]) -> QuantMethod:
        """Returns the method for experts, given each module's path, weight and expert.

        One kernel multiplies all experts, so they stay unquantized unless each weight has one
        format, and the projections of each expert in it have one activation order.
        """
        formats = defaultdict[str, set[WeightFormat | None]](set)
        orders = defaultdict[tuple[str, int], set[int]](set)
        for path, name, expert in projections:
            module = self._format_of(path)
            formats[name].add(module.format)
            orders[name, expert].add(module.order_digest)
        packed = {
            name: first
            for name, (first, *others) in formats.items()
            if isinstance(first, PackedFormat) and not others
        }
        if packed.keys() == formats.keys() and all(len(each) == 1 for each in orders.values()):
            return PackedMethod(packed)
        return _fp8_or_unquantized([each for found in formats.values() for each in found])

    def _format_of(self, path: str) -> ModuleFormat:
        if self.packed is not None:
            stack = path.rsplit(".", 2)[0]  # if the path is that of an expert's projection
            if module := self.packed.get(path) or self.packed.get(stack):
                return module
            if not self.scheme.has_fp8:
                return ModuleFormat(None)
        names = {path}
        for stored, own in reversed(self.renames):
            names |= {each.replace(own, stored, 1) for each in names}
        declared = self.scheme.format_of(names)
        is_refuted = self.packed is not None and isinstance(declared, PackedFormat)
        return ModuleFormat(None if is_refuted else declared)


def _fp8_or_unquantized(formats: Sequence[WeightFormat | None]) -> QuantMethod:
    """Merged modules stay unquantized unless all of them are in FP8."""
    fp8 = [each for each in formats if isinstance(each, Fp8Format)]
    return Fp8Method(fp8) if len(fp8) == len(formats) else UNQUANTIZED
