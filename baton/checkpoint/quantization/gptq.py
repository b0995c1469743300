"""The config of GPTQ checkpoints, which AutoGPTQ, GPTQModel and transformers write."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel

from baton.checkpoint.quantization.fields import (
    LOWER_CASE,
    GroupSize,
    Pattern,
    Unsupported,
    group_size_or_none,
)
from baton.checkpoint.quantization.formats import Layout, NumberType, PackedFormat
from baton.checkpoint.quantization.scheme import QuantScheme, Rule, for_all_modules

_Format = Annotated[Literal["gptq", "gptq_v2"], LOWER_CASE]


class Overrides(BaseModel):
    """The settings that an entry of `dynamic` changes."""

    bits: Literal[4, 8] | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    pack_dtype: Literal["int32"] = "int32"


class GptqModelKeys(BaseModel):
    """The keys that GPTQModel adds, to the configs of GPTQ and of AWQ."""

    dynamic: dict[Pattern, Overrides] | None = None
    pack_dtype: Literal["int32"] = "int32"
    rotation: Unsupported = None
    activation: Unsupported = None
    adapter: Unsupported = None

    @abstractmethod
    def _format(self, overrides: Overrides) -> PackedFormat: ...

    def _dynamic_rules(self) -> Iterator[Rule]:
        """A key is a pattern. After `-:` it names modules that are not quantized."""
        for key, overrides in (self.dynamic or {}).items():
            weights = None if key.startswith("-:") else self._format(overrides)
            yield Rule(weights, (re.sub("^[+-]:", "", key),))


class GptqConfig(GptqModelKeys):
    quant_method: Literal["gptq"]
    bits: Literal[4, 8]
    group_size: GroupSize = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False  # the groups were fixed before the inputs were reordered
    checkpoint_format: _Format | None = None
    format: _Format = "gptq"  # its later name
    is_marlin_format: Literal[False] = False
    modules_in_block_to_quantize: list[list[str]] | None = None

    def scheme(self) -> QuantScheme:
        rules = [*self._dynamic_rules(), for_all_modules(self._format(Overrides()))]
        if stages := self.modules_in_block_to_quantize:
            endings = "|".join(re.escape(name) for stage in stages for name in stage)
            rules.insert(0, Rule(None, (f"(?!.*(?:{endings})$)",)))
        return QuantScheme(tuple(rules))

    def _format(self, overrides: Overrides) -> PackedFormat:
        own = self.model_copy(update=overrides.model_dump(exclude_none=True))
        group_size = group_size_or_none(own.group_size)
        return PackedFormat(
            Layout(self.checkpoint_format or self.format),
            NumberType.integer(own.bits),
            group_size,
            has_zero_points=not own.sym,
            has_activation_order=own.desc_act and bool(group_size) and not self.static_groups,
        )
