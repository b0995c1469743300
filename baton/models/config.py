"""The config.json keys that all decoder families share, and the checks on them."""

import json
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from baton.checkpoint.config import JsonObject
from baton.core.errors import BatonError
from baton.layers.attention import AttentionSpec
from baton.layers.norm import RMSNorm
from baton.layers.qk_norm import QKNormSpec
from baton.layers.rope import (
    MRope,
    PartialRopeConfig,
    RopeConfig,
    RotaryEmbedding,
    cos_sin_table,
    inverse_frequencies,
)

_NOT_IN_EFFECTIVE_CONFIG = {
    # `effective_config` gives these in another form.
    *("rope_scaling", "rope_parameters", "original_max_position_embeddings"),
    *("use_sliding_window", "max_window_layers"),
    # Every value that is accepted means the same.
    *("model_type", "is_causal", "per_layer_config"),
    # These say which weights are stored, or how long a text may be.
    *("tie_word_embeddings", "num_nextn_predict_layers", "max_position_embeddings"),
}


class DecoderConfig(BaseModel):
    """The keys of config.json that decide what a decoder computes.

    The defaults are transformers' for Llama, and a family overrides those that differ. An option
    that Baton does not implement is typed so that only its harmless value is accepted.
    """

    model_types: ClassVar[tuple[str, ...]]  # the family's values of `model_type`
    ignored_keys: ClassVar[tuple[str, ...]] = ()  # keys below that transformers' family ignores
    key_aliases: ClassVar[tuple[tuple[str, str], ...]] = ()  # (alias, key)
    has_windows: ClassVar[bool] = False  # whether transformers' attention applies `sliding_window`

    model_type: str | None = None
    vocab_size: PositiveInt
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None  # where transformers 5 keeps the two above
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: float | None = Field(None, ge=1, le=1)
    hidden_act: Literal["silu"] = "silu"
    # transformers' cache and masks read these in every family.
    sliding_window: PositiveInt | None = None
    attention_chunk_size: PositiveInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    is_causal: Literal[True] | None = None
    is_encoder_decoder: Literal[False] = False
    kv_sharing_modes: None = None
    per_layer_config: JsonObject | None = Field(None, max_length=0)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, stored: JsonObject) -> JsonObject:
        kept = {key: value for key, value in stored.items() if key not in cls.ignored_keys}
        for alias, key in cls.key_aliases:
            if alias in kept and kept.setdefault(key, kept[alias]) != kept[alias]:
                raise ValueError(
                    f"{key} is {kept[key]} and {alias} is {kept[alias]}, but they are one "
                    "setting; give both the same value"
                )
        return kept | {"rope_scaling": kept.get("rope_scaling") or None}

    @model_validator(mode="after")
    def _check_types(self) -> Self:
        if self.model_type not in (None, *self.model_types):
            raise ValueError(
                f"model_type is {self.model_type}, but architectures names a model of type "
                f"{self.model_types[0]}; --hf-overrides can correct either"
            )
        if "sliding_attention" in (self.layer_types or ()) and not self.window:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")
        layer_types = self.layer_types
        if self.window and layer_types is not None and len(layer_types) < self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(layer_types)} entries, but num_hidden_layers is "
                f"{self.num_hidden_layers}; give one for each layer"
            )
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        self.check_sizes()
        return self

    def check_sizes(self) -> None:
        """Raises ValueError unless the family's layers support these sizes."""
        self.attention_spec.check()

    def check_windows(self, max_len: int) -> None:
        """Raises if a sequence of `max_len` tokens would outgrow a window that is not applied."""
        for key, window in self._unapplied_windows.items():
            if window and window < max_len:
                raise BatonError(
                    f"config.json: {key} is {window:,}, less than the model length of "
                    f"{max_len:,}, and this family has no such attention; pass "
                    f"--max-model-len {window}, or if the key is a leftover, "
                    f"--hf-overrides '{json.dumps({key: None})}'"
                )

    def effective_config(self) -> JsonObject:
        """Returns the settings that decide what given weights compute, each in one spelling."""
        rope = self.rope.model_dump(exclude={"original_max_position_embeddings"})
        if self.rope.rope_type in ("llama3", "yarn"):
            rope["original_max_position_embeddings"] = self._original_context
        resolved = {
            "rope_theta": self._theta,
            "num_key_value_heads": self.attention_spec.kv_heads,
            "head_dim": self.attention_spec.head_dim,
        }
        sliding = [index for index in range(self.num_hidden_layers) if self.window_of(index)]
        windows: JsonObject = {
            "sliding_window": self.window if sliding else None,
            "layer_types": [*sliding],
        }
        stored = self.model_dump(exclude=_NOT_IN_EFFECTIVE_CONFIG)
        return stored | rope | resolved | windows | self._unapplied_windows

    def rms_norm(self) -> RMSNorm:
        """Returns a new norm of the hidden states."""
        return RMSNorm(self.hidden_size, self.rms_norm_eps)

    def for_layer(self, layer_index: int) -> Self:
        """Returns the config as one layer sees it, if layers differ in their heads or RoPE."""
        return self

    def layer_spec(self, layer_index: int) -> AttentionSpec:
        """Returns one layer's attention. A window that no text can outgrow is left out."""
        spec, window = self.for_layer(layer_index).attention_spec, self.window_of(layer_index)
        is_needed = window and window < self.max_position_embeddings
        return spec._replace(window=window) if is_needed else spec

    @property
    def window(self) -> int | None:
        """The window of the layers that have one."""
        return self.sliding_window

    def window_of(self, layer_index: int) -> int | None:
        return self.window if self.has_windows and self.is_sliding(layer_index) else None

    def is_sliding(self, layer_index: int) -> bool:
        if self.layer_types is None:
            return self.is_sliding_by_default(layer_index)
        return bool(self.window) and self.layer_types[layer_index] == "sliding_attention"

    def is_sliding_by_default(self, layer_index: int) -> bool:
        """Returns whether the layer has the window, if config.json has no `layer_types`."""
        return True

    @property
    def attention_spec(self) -> AttentionSpec:
        heads = self.num_attention_heads
        head_dim = self.head_dim or self.hidden_size // heads
        return AttentionSpec(heads, self.num_key_value_heads or heads, head_dim)

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def output_bias(self) -> bool:
        return self.attention_bias

    @property
    def qk_norm(self) -> QKNormSpec | None:
        return None

    def keys_are_values(self, layer_index: int) -> bool:
        return False

    def has_rope(self, layer_index: int) -> bool:
        return True

    @property
    def rope(self) -> RopeConfig:
        return self.rope_scaling or self.rope_parameters or RopeConfig()

    @property
    def rotary_dim(self) -> int:
        return self.rope.rotary_dim(self.attention_spec.head_dim)

    @property
    def is_rope_interleaved(self) -> bool:
        return False

    @property
    def rope_key(self) -> tuple[object, ...]:
        """Equal for two layers' configs if they have the same `rotary_embedding`."""
        return self.rope.model_dump_json(), self._theta, self.rotary_dim

    def rotary_embedding(self, max_len: int, device: torch.device) -> RotaryEmbedding:
        cos_sin = cos_sin_table(self._inv_freq(device), max_len, self.rope.cos_sin_scale)
        return RotaryEmbedding(cos_sin, self.is_rope_interleaved)

    def mrope(self, axes: Sequence[int], device: torch.device) -> MRope:
        """Returns the M-RoPE in which each pair of a head turns with one of these axes."""
        inv_freq = self._inv_freq(device)
        if len(axes) != len(inv_freq):
            raise BatonError(
                f"config.json: mrope_section covers {len(axes)} pairs of a head, "
                f"and RoPE rotates {len(inv_freq)}"
            )
        return MRope(inv_freq, torch.tensor(axes, device=device), self.rope.cos_sin_scale)

    def _inv_freq(self, device: torch.device) -> torch.Tensor:
        return inverse_frequencies(
            self.rope, self._theta, self._original_context, self.rotary_dim, device
        )

    @property
    def _theta(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def _original_context(self) -> int:
        return (
            self.original_max_position_embeddings
            or self.rope.original_max_position_embeddings
            or self.max_position_embeddings
        )

    @property
    def _unapplied_windows(self) -> dict[str, int | None]:
        """The windows, by key, that transformers' cache has and the family's attention lacks."""
        has_layer_types = self.layer_types is not None
        windows = {"attention_chunk_size": None if has_layer_types else self.attention_chunk_size}
        if not self.has_windows and any(map(self.is_sliding, range(self.num_hidden_layers))):
            windows["sliding_window"] = self.window
        return windows


class PartialRotaryConfig(DecoderConfig):
    """The config of a family whose RoPE may rotate only the first part of each head."""

    rope_scaling: PartialRopeConfig | None = None
    rope_parameters: PartialRopeConfig | None = None
    partial_rotary_factor: float | None = Field(None, gt=0, le=1)

    @property
    def default_rotary_factor(self) -> float:
        return 1.0

    @property
    def rope(self) -> RopeConfig:
        rope = self.rope_scaling or self.rope_parameters or PartialRopeConfig()
        if "partial_rotary_factor" in rope.model_fields_set:
            return rope
        factor = self.partial_rotary_factor or self.default_rotary_factor
        return rope.model_copy(update={"partial_rotary_factor": factor})

    def check_sizes(self) -> None:
        super().check_sizes()
        if self.rotary_dim % 2 or not self.rotary_dim:
            raise ValueError(
                f"partial_rotary_factor rotates {self.rotary_dim} dimensions of a head; it must "
                "rotate an even number"
            )
