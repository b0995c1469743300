"""Parses the `quantization_config` of a config.json into a scheme. Only FP8 is accepted."""

import fnmatch
import re
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    Field,
    JsonValue,
    PositiveFloat,
    field_validator,
)

FP8_BLOCK_SIZE = 128  # rows and columns that share a scale, in a checkpoint that has blocks


@dataclass(frozen=True)
class Fp8Scheme:
    """Says which modules have FP8 weights, and how their scales and activations are treated.

    The patterns are regular expressions that match a module's name in a checkpoint, from its start.
    """

    name: ClassVar[str] = "fp8"

    has_blocks: bool = False  # otherwise a scale covers whole rows
    targets: str = ""
    ignored: str | None = None
    weight_only: str | None = None  # the modules whose activations are not quantized
    activation_limit: float | None = None  # a linear layer's inputs are clamped to this magnitude
    renames: tuple[tuple[str, str], ...] = ()  # the model's `weight_renames`

    def covers(self, name: str) -> bool:
        """Returns whether the module's weight is quantized."""
        return not self._matches(self.ignored, name) and self._matches(self.targets, name)

    def quantizes_activations(self, name: str) -> bool:
        return not self._matches(self.weight_only, name)

    def _matches(self, pattern: str | None, name: str) -> bool:
        """Returns whether the pattern matches any name that a checkpoint may give the module."""
        names = {name}
        for stored, own in reversed(self.renames):
            names |= {each.replace(own, stored, 1) for each in names}
        return pattern is not None and any(re.match(pattern, each) for each in names)


QuantScheme: TypeAlias = Fp8Scheme  # the union of the supported formats' schemes


def _check_regex(pattern: str) -> str:
    try:
        re.compile(f"(?:{pattern.removeprefix('re:')})")
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from error
    return pattern


_Patterns = list[Annotated[str, AfterValidator(_check_regex)]]
_Block = tuple[Literal[128], Literal[128]]


class _Fp8Config(BaseModel):
    """The format of transformers' `fp8` and `fbgemm_fp8` methods."""

    quant_method: Literal["fp8", "fbgemm_fp8"]
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    activation_scale_ub: PositiveFloat | None = 1200.0  # only fbgemm_fp8 reads it
    dequantize: bool = False
    weight_block_size: _Block | None = None
    ignored_layers: _Patterns | None = None
    modules_to_not_convert: _Patterns | None = None

    def scheme(self) -> Fp8Scheme:
        # An entry may name any run of a module's dotted parts.
        entries = [*(self.ignored_layers or ()), *(self.modules_to_not_convert or ())]
        names = "|".join(entry.removesuffix(".weight").rstrip(".") for entry in entries)
        ignored = rf"(?:.*\.)?(?:{names})(?:\.|$)" if entries else None
        return Fp8Scheme(
            has_blocks=bool(self.weight_block_size),
            ignored=ignored,
            weight_only="" if self.dequantize else None,
            activation_limit=self.activation_scale_ub
            if self.quant_method == "fbgemm_fp8"
            else None,
        )


class _ModelOptConfig(BaseModel):
    """The format of NVIDIA's ModelOpt."""

    quant_method: Literal["modelopt"]
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN"]
    ignore: list[str] | None = None

    def scheme(self) -> Fp8Scheme:
        # The entries of `ignore` are shell patterns.
        return Fp8Scheme(ignored="|".join(map(fnmatch.translate, self.ignore or ())) or None)


class _Fp8Args(BaseModel):
    num_bits: Literal[8]
    type: Literal["float"]
    symmetric: Literal[True] = True


class _WeightArgs(_Fp8Args):
    strategy: Literal["tensor", "channel", "block"]
    block_structure: _Block | Literal["128x128"] | None = None


class _ConfigGroup(BaseModel):
    targets: _Patterns
    weights: _WeightArgs
    input_activations: _Fp8Args | None = None
    output_activations: _Fp8Args | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class _CompressedTensorsConfig(BaseModel):
    """The format of compressed-tensors, which llm-compressor writes."""

    quant_method: Literal["compressed-tensors"]
    config_groups: dict[str, _ConfigGroup] = Field(min_length=1)
    format: Literal["float-quantized", "naive-quantized"]
    ignore: _Patterns | None = None
    kv_cache_scheme: _Fp8Args | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, JsonValue] | None = Field(None, max_length=0)

    def scheme(self) -> Fp8Scheme:
        groups = self.config_groups.values()
        targets = [target for group in groups for target in group.targets]
        return Fp8Scheme(
            has_blocks=any(group.weights.strategy == "block" for group in groups),
            targets="" if "Linear" in targets else _any_of(targets),
            ignored=_any_of(self.ignore or []) or None,
            weight_only=self._weight_only(),
        )

    def _weight_only(self) -> str | None:
        """Returns the pattern of the weight-only modules.

        A group that names a module takes precedence over one that names the class, `Linear`.
        """
        groups = self.config_groups.values()
        weight_only_targets = [
            name for group in groups if not group.input_activations for name in group.targets
        ]
        quantized_targets = [
            name for group in groups if group.input_activations for name in group.targets
        ]
        if "Linear" not in weight_only_targets:
            return _any_of(weight_only_targets) or None
        return f"(?!{_any_of(quantized_targets)})" if quantized_targets else ""


def _any_of(entries: list[str]) -> str:
    """Returns a pattern for any of the entries. Each is a whole name, or `re:` and a pattern."""
    return "|".join(
        f"(?:{entry[3:]})" if entry.startswith("re:") else f"{re.escape(entry)}$"
        for entry in entries
    )


class QuantizationSection(BaseModel):
    """The quantization key of a config.json. Early compressed-tensors files use its second name."""

    quantization_config: (
        Annotated[
            _Fp8Config | _ModelOptConfig | _CompressedTensorsConfig,
            Field(discriminator="quant_method"),
        ]
        | None
    ) = Field(None, validation_alias=AliasChoices("quantization_config", "compression_config"))

    @field_validator("quantization_config", mode="before")
    @classmethod
    def _refuse_mxfp4(cls, stored: JsonValue) -> JsonValue:
        if isinstance(stored, dict) and stored.get("quant_method") == "mxfp4":
            raise ValueError(
                "the weights are in MXFP4, which Baton does not read; serve a copy in bfloat16, "
                "which transformers saves after loading them with Mxfp4Config(dequantize=True)"
            )
        return stored

    def scheme(self) -> QuantScheme | None:
        return self.quantization_config.scheme() if self.quantization_config else None
