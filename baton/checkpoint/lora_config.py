"""Reads the adapter_config.json of a LoRA adapter that PEFT saved."""

import math
import re
from functools import cached_property
from typing import Generic, Literal, Self, TypeVar

from pydantic import BaseModel, FiniteFloat, PositiveInt, field_validator, model_validator

T = TypeVar("T")

# Options that make an adapter more than a low-rank update of the base's own matrices.
_REFUSED_OPTIONS = {
    "use_dora": "DoRA is not supported",
    "use_qalora": "QA-LoRA is not supported",
    "use_bdlora": "block-diagonal LoRA is not supported",
    "alora_invocation_tokens": "activated LoRA (aLoRA) is not supported",
    "lora_bias": "an adapter cannot have biases",
    "modules_to_save": "an adapter cannot replace whole modules",
    "trainable_token_indices": "an adapter cannot replace token embeddings",
    "layer_replication": "an adapter cannot add layers",
}
# PEFT turns on each of its other variants by such a key. Only these leave plain LoRA behind.
_VARIANT_KEY = re.compile(r"use_.*|.*_config")
_TRAINING_OPTIONS = {
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_config", "runtime_config"),
}
# The values of `init_lora_weights` that leave the base's weights as they are.
_PLAIN_INITIALIZATIONS = "gaussian", "eva", "orthogonal", "mica", "nora"
# A pattern that spells out a path through a numbered layer. EVA writes one for each module.
_MODULE_PATH = re.compile(r"(?:\w+\.)+\d+(?:\.\w+)+")


class _Patterns(Generic[T]):
    """Finds the value of the first pattern that matches a name, or its end after a dot."""

    def __init__(self, patterns: dict[str, T] | None, default: T) -> None:
        self._values = [*(patterns or {}).values(), default]
        # Both give a pattern's index. Trying every path on every name would take quadratic time.
        self._paths: dict[str, int] = {}
        self._expressions: dict[re.Pattern[str], int] = {}
        for index, key in enumerate(patterns or ()):
            if _MODULE_PATH.fullmatch(key):
                self._paths[key] = index
            else:
                self._expressions[_compile(key)] = index

    def __getitem__(self, name: str) -> T:
        parts = name.split(".")
        ends = (".".join(parts[start:]) for start in range(len(parts)))
        matches = [self._paths[end] for end in ends if end in self._paths]
        matches += (index for each, index in self._expressions.items() if each.fullmatch(name))
        return self._values[min(matches, default=-1)]


class LoraConfig(BaseModel, extra="allow"):
    """The keys that decide what an adapter computes. Its tensors say which modules it changes."""

    peft_type: Literal["LORA"]
    peft_version: str | None = None  # PEFT writes it from 0.18 on
    task_type: Literal["CAUSAL_LM", "FEATURE_EXTRACTION"] | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    target_parameters: list[str] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _check_patterns(cls, patterns: dict[str, T] | None) -> dict[str, T] | None:
        for pattern in patterns or ():
            try:
                if not _MODULE_PATH.fullmatch(pattern):
                    _compile(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error
        return patterns

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            is_variant = _VARIANT_KEY.fullmatch(key) and key not in _TRAINING_OPTIONS
            if value and (key in _REFUSED_OPTIONS or is_variant):
                reason = _REFUSED_OPTIONS.get(key, "that variant of LoRA is not supported")
                raise ValueError(f"{key} is set, and {reason}; merge it into the model instead")
        initialization = self.init_lora_weights
        if isinstance(initialization, str) and initialization.lower() not in _PLAIN_INITIALIZATIONS:
            raise ValueError(
                f"init_lora_weights is {initialization!r}, so the adapter needs a changed base "
                "model; save it with PEFT's path_initial_model_for_weight_conversion, or merge it "
                "into the model"
            )
        return self

    @property
    def version(self) -> tuple[int, ...] | None:
        """The release of PEFT that saved it, if known."""
        match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", self.peft_version or "")
        return tuple(map(int, match.groups())) if match else None

    @cached_property
    def _ranks(self) -> _Patterns[int]:
        return _Patterns(self.rank_pattern, self.r)

    @cached_property
    def _alphas(self) -> _Patterns[float]:
        return _Patterns(self.alpha_pattern, self.lora_alpha)

    def rank_of(self, name: str) -> int:
        """Returns the rank of a module, or of a parameter in `target_parameters`."""
        return self._ranks[name]

    def scale_of(self, name: str) -> float:
        """Returns the factor of its update B @ A."""
        alpha, rank = self._alphas[name], self.rank_of(name)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def parameters_of(self, module: str) -> list[str]:
        """Returns the module's parameters that `target_parameters` names, in PEFT's order.

        A bare name such as `down_proj` matches in every module, and only experts have it.
        """
        found = set[str]()
        for target in self.target_parameters or ():
            owner, _, parameter = target.rpartition(".")
            if f".{module}".endswith(f".{owner or 'experts'}") or target == "weight":
                found.add(parameter)
        return sorted(found, key=lambda name: (not name.endswith("up_proj"), name))


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:.*\.)?(?:{pattern})")
