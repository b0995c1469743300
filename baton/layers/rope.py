"""The angles of rotary position embedding, and the ways that configs scale them."""

import math
from typing import Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor


class RopeConfig(BaseModel):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: float = Field(default=1.0, ge=1, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # Some families have one such object for each type of layer, under these keys.
    full_attention: None = None
    sliding_attention: None = None

    @model_validator(mode="after")
    def _has_a_factor(self) -> Self:
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        return self

    def sharpening(self, strength: float) -> float:
        """YaRN's factor on queries and on keys, which keeps attention over more keys as sharp."""
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))

    @property
    def amplitude(self) -> float:
        """Of the cosines and sines."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1)


def cos_sin_table(
    rope: RopeConfig,
    theta: float,
    context: int,
    head_dim: int,
    positions: int,
    device: torch.device,
) -> Tensor:
    """[positions, 2, head_dim / 2], float32. `context` is the length before any scaling."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=device) / head_dim
    frequencies = 1.0 / theta**exponents
    slowed = frequencies / rope.factor
    if rope.rope_type == "linear":
        frequencies = slowed
    elif rope.rope_type == "llama3":
        # Waves that turn often within the original context stay, and slow ones are stretched.
        turns = frequencies * context / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        frequencies = torch.lerp(slowed, frequencies, kept.clamp(0, 1))
    elif rope.rope_type == "yarn":
        # The same idea, with a ramp over the pairs between those that turn so many times.
        first, last = (
            head_dim / 2 * math.log(context / (2 * math.pi * beta), theta)
            for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        ramp = (torch.arange(head_dim // 2, device=device) - first) / (last - first or 1e-3)
        frequencies = torch.lerp(frequencies, slowed, ramp.clamp(0, 1))
    angles = torch.arange(positions, dtype=torch.float32, device=device).outer(frequencies)
    return torch.stack((angles.cos(), angles.sin()), dim=1) * rope.amplitude
