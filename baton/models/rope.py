"""The angles of rotary position embedding, and the ways that configs scale them."""

import math
from typing import Literal

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat
from torch import Tensor


class RopeConfig(BaseModel):
    rope_type: Literal["default", "linear", "llama3"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: float = Field(default=1.0, ge=1, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: int = 8192


def cos_sin_table(
    rope: RopeConfig, theta: float, head_dim: int, positions: int, device: torch.device
) -> Tensor:
    """[positions, 2, head_dim / 2], float32"""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=device) / head_dim
    frequencies = 1.0 / theta**exponents
    slowed = frequencies / rope.factor
    if rope.rope_type == "linear":
        frequencies = slowed
    elif rope.rope_type == "llama3":
        # Waves that turn often within the original context stay, and slow ones are stretched.
        turns = frequencies * rope.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        frequencies = torch.lerp(slowed, frequencies, kept.clamp(0, 1))
    angles = torch.arange(positions, dtype=torch.float32, device=device).outer(frequencies)
    return torch.stack((angles.cos(), angles.sin()), dim=1)
