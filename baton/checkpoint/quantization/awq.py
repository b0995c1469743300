"""The config of AWQ checkpoints, which AutoAWQ, GPTQModel and transformers write."""

import re
from typing import Annotated, Literal

from pydantic import field_validator

from baton.checkpoint.quantization.fields import LOWER_CASE, GroupSize, group_size_or_none
from baton.checkpoint.quantization.formats import Layout, NumberType, PackedFormat
from baton.checkpoint.quantization.gptq import GptqModelKeys, Overrides
from baton.checkpoint.quantization.scheme import QuantScheme, Rule, for_all_modules

_Gemm = Annotated[Literal["gemm"], LOWER_CASE]  # the other layouts are those of certain kernels


class AwqConfig(GptqModelKeys):
    quant_method: Literal["awq"]
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    version: _Gemm | None = None
    format: _Gemm | None = None
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None

    @field_validator("backend")
    @classmethod
    def _check_backend(cls, backend: str | None) -> str | None:
        if backend == "llm-awq":
            raise ValueError("its files are laid out for its own kernels; Baton reads AutoAWQ's")
        return backend

    @field_validator("dynamic")
    @classmethod
    def _check_dynamic(cls, dynamic: dict[str, Overrides] | None) -> dict[str, Overrides] | None:
        if any(each.bits not in (None, 4) for each in (dynamic or {}).values()):
            raise ValueError("AWQ weights must have 4 bits")
        return dynamic

    def scheme(self) -> QuantScheme:
        # An entry may be any part of a name.
        ignored = tuple(f".*{re.escape(entry)}" for entry in self.modules_to_not_convert or ())
        default = for_all_modules(self._format(Overrides()))
        return QuantScheme((Rule(None, ignored), *self._dynamic_rules(), default))

    def _format(self, overrides: Overrides) -> PackedFormat:
        # The files have zero points whatever `zero_point` says.
        group_size = group_size_or_none(overrides.group_size or self.group_size)
        return PackedFormat(Layout.AWQ, NumberType.INT4, group_size, has_zero_points=True)
