"""Says which format each module of a checkpoint has."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from baton.checkpoint.quantization.formats import Fp8Format, PackedFormat, WeightFormat


@dataclass(frozen=True)
class Rule:
    """Gives a format to some modules, by their names in a checkpoint."""

    format: WeightFormat | None  # None leaves them unquantized
    patterns: tuple[str, ...] = ()  # regular expressions that match a name from its start
    names: frozenset[str] = frozenset()
    covers_children: bool = False  # of the modules in `names`

    def matches(self, module: str) -> bool:
        paths = accumulate(module.split("."), "{}.{}".format) if self.covers_children else [module]
        is_named = not self.names.isdisjoint(paths)
        return is_named or any(each.match(module) for each in self._compiled)

    @cached_property
    def _compiled(self) -> list[re.Pattern[str]]:
        return [re.compile(pattern) for pattern in self.patterns]


def for_all_modules(weight_format: WeightFormat) -> Rule:
    return Rule(weight_format, patterns=("",))


@dataclass(frozen=True)
class QuantScheme:
    """What a `quantization_config` declares. The first rule that matches a module decides."""

    rules: tuple[Rule, ...]

    @property
    def name(self) -> str:
        """The types of its weights, such as "fp8" or "fp8 and nvfp4"."""
        types = {each.number_type.lower() for each in self.packed_formats}
        return " and ".join(sorted(types | {"fp8"} if self.has_fp8 else types))

    @property
    def has_fp8(self) -> bool:
        return any(isinstance(rule.format, Fp8Format) for rule in self.rules)

    @property
    def packed_formats(self) -> set[PackedFormat]:
        return {rule.format for rule in self.rules if isinstance(rule.format, PackedFormat)}

    def format_of(self, names: Collection[str]) -> WeightFormat | None:
        """Returns the format of a module, given every name that a checkpoint may give it."""
        return next(self._matching_formats(names), None)

    def packed_format_of(self, name: str) -> PackedFormat | None:
        """Returns the format of a module that is known to be stored packed, even if it is ignored.

        Libraries differ in how they read a list of ignored modules, so the files decide.
        """
        formats = self._matching_formats([name])
        return next((each for each in formats if isinstance(each, PackedFormat)), None)

    def _matching_formats(self, names: Collection[str]) -> Iterator[WeightFormat | None]:
        return (rule.format for rule in self.rules if any(map(rule.matches, names)))


FP8_AT_LOAD = QuantScheme((for_all_modules(Fp8Format(has_blocks=False)),))  # `--quantization fp8`
