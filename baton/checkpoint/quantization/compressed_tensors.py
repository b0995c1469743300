"""The config of compressed-tensors, which llm-compressor writes."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, JsonValue, model_validator

from baton.checkpoint.quantization.fields import (
    Fp8Block,
    GroupSize,
    Pattern,
    Unsupported,
    group_size_or_none,
)
from baton.checkpoint.quantization.formats import (
    MXFP4_GROUP_SIZE,
    NVFP4_GROUP_SIZE,
    Fp8Format,
    Layout,
    NumberType,
    PackedFormat,
    WeightFormat,
)
from baton.checkpoint.quantization.scheme import QuantScheme, Rule

_Format = Literal[
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
]
_FP4_TYPES = {NVFP4_GROUP_SIZE: NumberType.NVFP4, MXFP4_GROUP_SIZE: NumberType.MXFP4}
# A target may name a class of modules. These match the modules of that class, the widest last.
_CLASS_PATTERNS = {"Embedding": r".*\bembed_tokens\w*$", "Linear": ""}


class _FloatArgs(BaseModel):
    """How activations or KV are quantized."""

    type: Literal["float"]
    num_bits: Literal[4, 8]
    symmetric: Literal[True] = True


class _FloatWeights(_FloatArgs):
    strategy: Literal["tensor", "channel", "block", "group", "tensor_group"]
    group_size: int | None = None
    block_structure: Fp8Block | Literal["128x128"] | None = None

    @model_validator(mode="after")
    def _check_granularity(self) -> Self:
        has_groups = self.strategy.endswith("group")
        if self.num_bits == 8 and has_groups:
            raise ValueError(f"FP8 with the strategy {self.strategy!r} is not supported")
        if self.num_bits == 4 and not (has_groups and self.group_size in _FP4_TYPES):
            raise ValueError("floats with num_bits 4 need groups of 16 (NVFP4) or 32 (MXFP4)")
        return self

    def weight_format(self, quantizes_activations: bool) -> WeightFormat:
        if self.num_bits == 8:
            return Fp8Format(self.strategy == "block", quantizes_activations)
        assert self.group_size
        return PackedFormat(Layout.COMPRESSED_TENSORS, _FP4_TYPES[self.group_size], self.group_size)


class _IntWeights(BaseModel):
    type: Literal["int"]
    num_bits: Literal[4, 8]
    symmetric: bool = True
    strategy: Literal["channel", "group"]
    group_size: GroupSize | None = None
    # With "weight" and "static", the order mattered only while the weights were quantized.
    actorder: Literal["group", "dynamic", "weight", "static"] | bool | None = None

    @model_validator(mode="after")
    def _check_granularity(self) -> Self:
        if (self.strategy == "group") != bool(group_size_or_none(self.group_size)):
            raise ValueError(
                f"the strategy {self.strategy!r} cannot have group_size {self.group_size}"
            )
        return self

    def weight_format(self, quantizes_activations: bool) -> WeightFormat:
        group_size = group_size_or_none(self.group_size)
        return PackedFormat(
            Layout.COMPRESSED_TENSORS,
            NumberType.integer(self.num_bits),
            group_size,
            has_zero_points=not self.symmetric,
            has_activation_order=bool(group_size) and self.actorder in ("group", "dynamic", True),
        )


class _ConfigGroup(BaseModel):
    targets: list[Pattern]
    weights: Annotated[_FloatWeights | _IntWeights, Field(discriminator="type")]
    input_activations: _FloatArgs | None = None
    output_activations: _FloatArgs | None = None
    format: _Format | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_activations(cls, stored: JsonValue) -> JsonValue:
        match stored:
            case {
                "weights": {"type": "int", "num_bits": weight_bits},
                "input_activations": {"type": kind, "num_bits": bits},
            }:
                raise ValueError(
                    f"W{weight_bits}A{bits}, with integer weights and {kind} input_activations, is "
                    "not supported; integer weights must be W4A16 or W8A16"
                )
        return stored


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensorsConfig(BaseModel):
    quant_method: Literal["compressed-tensors"]
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: Unsupported = None
    transform_config: Unsupported = None
    config_groups: dict[str, _ConfigGroup] = Field(min_length=1)
    format: Literal[_Format, "mixed-precision"]
    ignore: list[Pattern] | None = None
    kv_cache_scheme: _FloatArgs | None = None

    @model_validator(mode="after")
    def _check_formats(self) -> Self:
        for name, group in self.config_groups.items():
            stored = group.format or self.format
            is_packed = group.weights.type == "int" or group.weights.num_bits == 4
            if stored != "mixed-precision" and is_packed != stored.endswith("pack-quantized"):
                raise ValueError(
                    f"{name} has weights of type {group.weights.type!r} with num_bits "
                    f"{group.weights.num_bits}, which Baton does not read in the format {stored!r}"
                )
        return self

    def scheme(self) -> QuantScheme:
        """A target that is a name takes precedence over a pattern, and that over a class."""
        formats = {
            target: group.weights.weight_format(bool(group.input_activations))
            for group in self.config_groups.values()
            for target in group.targets
        }
        names = [name for name in formats if not name.startswith("re:")]
        rules = [_rule(None, self.ignore or [])]
        for weights in dict.fromkeys(formats.values()):
            rules.append(_rule(weights, [name for name in names if formats[name] == weights]))
        rules += [_rule(formats[target], [target]) for target in sorted(formats.keys() - names)]
        rules += [
            Rule(formats[name], (pattern,))
            for name, pattern in _CLASS_PATTERNS.items()
            if name in formats
        ]
        return QuantScheme(tuple(rules))


def _rule(weights: WeightFormat | None, entries: Collection[str]) -> Rule:
    """Each entry is a whole name, or `re:` and a pattern."""
    patterns = {entry for entry in entries if entry.startswith("re:")}
    names = frozenset(entries) - patterns
    return Rule(weights, tuple(sorted(entry.removeprefix("re:") for entry in patterns)), names)
