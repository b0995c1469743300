"""The config.json keys that all decoder families share, and the checks on them."""

from typing import ClassVar, Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from baton.checkpoint.config import JsonObject
from baton.core.errors import BatonError
from baton.layers.attention import AttentionSpec
from baton.layers.rope import RopeConfig, RotaryEmbedding, cos_sin_table

_NOT_IN_EFFECTIVE_CONFIG = {
    # `effective_config` gives these in another form.
    *("rope_scaling", "rope_parameters", "original_max_position_embeddings", "layer_types"),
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
        if "sliding_attention" in (self.layer_types or ()) and not self.sliding_window:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        self.check_sizes()
        return self

    def check_sizes(self) -> None:
        """Raises ValueError unless the family's layers support these sizes."""
        self.attention_spec.check()

    def check_windows(self, max_len: int) -> None:
        """Raises if a sequence of `max_len` tokens would need windowed attention."""
        for key, window in self._windows.items():
            if window and window < max_len:
                raise BatonError(
                    f"config.json: {key} is {window:,}, less than the model length of "
                    f"{max_len:,}, and Baton's attention has no window; pass "
                    f"--max-model-len {window}"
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
        return self.model_dump(exclude=_NOT_IN_EFFECTIVE_CONFIG) | rope | resolved | self._windows

    @property
    def attention_spec(self) -> AttentionSpec:
        heads = self.num_attention_heads
        head_dim = self.head_dim or self.hidden_size // heads
        return AttentionSpec(heads, self.num_key_value_heads or heads, head_dim)

    @property
    def rope(self) -> RopeConfig:
        return self.rope_scaling or self.rope_parameters or RopeConfig()

    @property
    def rotary_dim(self) -> int:
        return self.attention_spec.head_dim

    @property
    def is_rope_interleaved(self) -> bool:
        return False

    def rotary_embedding(self, max_len: int, device: torch.device) -> RotaryEmbedding:
        cos_sin = cos_sin_table(
            self.rope, self._theta, self._original_context, self.rotary_dim, max_len, device
        )
        return RotaryEmbedding(cos_sin, self.is_rope_interleaved)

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
    def _windows(self) -> dict[str, int | None]:
        """The attention windows that are in use, by their keys."""
        has_layer_types = self.layer_types is not None
        is_sliding = not has_layer_types or "sliding_attention" in (self.layer_types or ())
        return {
            "sliding_window": self.sliding_window if is_sliding else None,
            "attention_chunk_size": None if has_layer_types else self.attention_chunk_size,
        }
