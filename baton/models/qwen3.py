"""Qwen3."""

from typing import ClassVar

from pydantic import PositiveInt

from baton.layers.qk_norm import QKNormSpec
from baton.models.decoder import Decoder
from baton.models.qwen2 import QwenConfig


class Qwen3Config(QwenConfig):
    """Qwen3's config.json."""

    model_types = ("qwen3",)
    ignored_keys: ClassVar[tuple[str, ...]] = ("mlp_bias",)

    head_dim: PositiveInt = 128

    @property
    def qk_norm(self) -> QKNormSpec:
        return QKNormSpec(self.rms_norm_eps)


class Qwen3(Decoder[Qwen3Config]):
    """Llama with QK-norm: an RMS norm on each query and key head."""

    config_type = Qwen3Config
