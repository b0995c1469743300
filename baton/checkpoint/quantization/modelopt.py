"""The config of NVIDIA's ModelOpt, which is in config.json or in a file of its own."""

import fnmatch
import re
from collections import defaultdict
from typing import Literal, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from baton.checkpoint.quantization.formats import (
    NVFP4_GROUP_SIZE,
    Fp8Format,
    Layout,
    NumberType,
    PackedFormat,
    WeightFormat,
)
from baton.checkpoint.quantization.scheme import QuantScheme, Rule, for_all_modules

_Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]


def _format(algorithm: _Algorithm) -> WeightFormat:
    if algorithm.startswith("FP8"):
        return Fp8Format(has_blocks=False)
    return PackedFormat(Layout.MODELOPT, NumberType.NVFP4, NVFP4_GROUP_SIZE)


class _Layer(BaseModel):
    quant_algo: _Algorithm
    group_size: Literal[16] | None = None


class ModelOptConfig(BaseModel):
    quant_method: Literal["modelopt"]
    quant_algo: Literal[_Algorithm, "MIXED_PRECISION"]
    group_size: int | None = None
    ignore: list[str] | None = Field(
        None, validation_alias=AliasChoices("ignore", "exclude_modules")
    )
    quantized_layers: dict[str, _Layer] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.quant_algo.endswith("NVFP4") and self.group_size not in (None, NVFP4_GROUP_SIZE):
            raise ValueError(f"group_size is {self.group_size}; NVFP4 has {NVFP4_GROUP_SIZE}")
        if self.quant_algo == "MIXED_PRECISION" and not self.quantized_layers:
            raise ValueError("quant_algo is MIXED_PRECISION, but there are no quantized_layers")
        return self

    def scheme(self) -> QuantScheme:
        # The entries of `ignore` are shell patterns.
        entries = self.ignore or []
        pattern = "|".join(fnmatch.translate(each) for each in entries if re.search(r"[*?[]", each))
        ignored = Rule(
            None, (pattern,) if pattern else (), frozenset(entries), covers_children=True
        )
        if self.quant_algo != "MIXED_PRECISION":
            return QuantScheme((ignored, for_all_modules(_format(self.quant_algo))))
        modules = defaultdict[WeightFormat, set[str]](set)
        for name, layer in (self.quantized_layers or {}).items():
            modules[_format(layer.quant_algo)].add(name)
        rules = (
            Rule(weights, names=frozenset(names), covers_children=True)
            for weights, names in modules.items()
        )
        return QuantScheme((ignored, *rules))
