"""Qwen3.5 with its tower, which is Qwen3-VL's without DeepStack."""

from pydantic import field_validator

from baton.models.qwen3_5 import Qwen3_5, Qwen3_5Moe
from baton.models.qwen3_vl import Qwen3VisionConfig, Qwen3VLConfig, WithQwen3Tower


class Qwen3_5VisionConfig(Qwen3VisionConfig):
    """Qwen3.5's `vision_config`."""

    deepstack_visual_indexes: tuple[()] = ()

    @field_validator("deepstack_visual_indexes", mode="before")
    @classmethod
    def _ignore(cls, stored: object) -> tuple[()]:
        """transformers does not read it."""
        return ()


class Qwen3_5TowerKeys(Qwen3VLConfig):
    """The keys of Qwen3.5's config.json for its tower."""

    vision_config: Qwen3_5VisionConfig


class _WithQwen3_5Tower(WithQwen3Tower):
    tower_config_type = Qwen3_5TowerKeys
    default_sections = (11, 11, 10)


class Qwen3_5Vision(_WithQwen3_5Tower, Qwen3_5):
    """Dense Qwen3.5."""


class Qwen3_5MoeVision(_WithQwen3_5Tower, Qwen3_5Moe):
    """Qwen3.5 with experts."""
