"""Rotary position embedding (RoPE), and the scaling methods that extend its context."""

import math
from typing import Literal, NamedTuple, Self

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor


class RotaryEmbedding(NamedTuple):
    """RoPE's table for one kind of layer. The attention back end applies it as it writes KV."""

    cos_sin: Tensor  # [positions, 2, rotary_dim / 2], float32; the rest of a head is not rotated
    interleaved: bool  # pairs are neighbours (GPT-J), and not one from each half (GPT-NeoX)


class MRope(NamedTuple):
    """Multimodal RoPE: a token has a time, a row and a column, and each pair turns with one.

    It has no table, since a video's times may exceed the length of any sequence.
    """

    inv_freq: Tensor  # [rotary_dim / 2], float32
    axes: Tensor  # [rotary_dim / 2]: 0 for time, 1 for the row, 2 for the column
    scale: float  # on the cosines and sines

    def cos_sin(self, positions: Tensor) -> Tensor:
        """[3, tokens] -> [tokens, 2, rotary_dim / 2]"""
        angles = positions.T.index_select(1, self.axes) * self.inv_freq
        cos_sin = torch.stack((angles.cos(), angles.sin()), dim=1)
        return cos_sin if self.scale == 1 else cos_sin * self.scale


class RopeConfig(BaseModel):
    """The `rope_scaling` or `rope_parameters` object of config.json."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"] = Field(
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
    # Some families nest one config for each type of layer under these keys. That is refused.
    full_attention: None = None
    sliding_attention: None = None

    @model_validator(mode="after")
    def _check_factor(self) -> Self:
        if (
            self.rope_type not in ("default", "proportional")
            and "factor" not in self.model_fields_set
        ):
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        return self

    def rotary_dim(self, head_dim: int) -> int:
        """Returns how many of a head's first dimensions the table covers."""
        if self.rope_type == "proportional":
            return head_dim
        return int(head_dim * self.partial_rotary_factor)

    def yarn_mscale(self, mscale: float) -> float:
        """Returns YaRN's sqrt(1/t) = 0.1 * mscale * ln(factor) + 1, for attention temperature t."""
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    @property
    def cos_sin_scale(self) -> float:
        """The factor on the cosines and sines: YaRN's `attention_factor`, given or derived."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_mscale(self.mscale) / self.yarn_mscale(self.mscale_all_dim)
        return self.yarn_mscale(1)


class PartialRopeConfig(RopeConfig):
    """The same object, for a family that can leave part of each head unrotated."""

    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)


def cos_sin_table(inv_freq: Tensor, positions: int, scale: float) -> Tensor:
    """Returns `RotaryEmbedding.cos_sin`."""
    angles = torch.arange(positions, dtype=torch.float32, device=inv_freq.device).outer(inv_freq)
    return torch.stack((angles.cos(), angles.sin()), dim=1) * scale


def inverse_frequencies(
    rope: RopeConfig, theta: float, original_context: int, rotary_dim: int, device: torch.device
) -> Tensor:
    """Returns each pair's angle for one position. `original_context` is before any scaling."""
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device=device) / rotary_dim
    inv_freq = 1.0 / theta**exponents
    interpolated = inv_freq / rope.factor
    if rope.rope_type == "linear":  # position interpolation
        inv_freq = interpolated
    elif rope.rope_type == "proportional":
        # The pairs and their frequencies are those of the whole head, and the slowest do not turn.
        inv_freq = interpolated
        inv_freq[int(rope.partial_rotary_factor * rotary_dim // 2) :] = 0
    elif rope.rope_type == "llama3":
        # High frequencies are kept, low ones are interpolated, and those between are blended.
        rotations = inv_freq * original_context / (2 * math.pi)
        smooth = (rotations - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        inv_freq = torch.lerp(interpolated, inv_freq, smooth.clamp(0, 1))
    elif rope.rope_type == "yarn":
        # NTK-by-parts: a linear ramp from the dimension that makes beta_fast rotations in the
        # original context, which is kept, to the one that makes beta_slow, which is interpolated.
        low, high = (
            rotary_dim / 2 * math.log(original_context / (2 * math.pi * beta), theta)
            for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, rotary_dim - 1)
        ramp = (torch.arange(rotary_dim // 2, device=device) - low) / (high - low or 1e-3)
        inv_freq = torch.lerp(inv_freq, interpolated, ramp.clamp(0, 1))
    return inv_freq
