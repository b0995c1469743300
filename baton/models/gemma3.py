"""Gemma 3's language model."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from baton.layers.attention import AttentionSpec
from baton.layers.norm import RMSNorm
from baton.layers.qk_norm import QKNormSpec
from baton.models.gemma import Gemma, GemmaConfig


class Gemma3Config(GemmaConfig):
    """Gemma 3's config.json, or its `text_config`."""

    model_types = ("gemma3_text",)

    vocab_size: PositiveInt = 262208
    num_hidden_layers: PositiveInt = 26
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = Field(6, exclude=True)  # every sixth layer is global
    query_pre_attn_scalar: PositiveFloat = 256
    attn_logit_softcapping: None = None  # transformers would not apply it
    use_bidirectional_attention: Literal[False] | None = Field(False, exclude=True)

    def is_sliding_by_default(self, layer_index: int) -> bool:
        return (layer_index + 1) % self.sliding_window_pattern != 0

    @property
    def attention_spec(self) -> AttentionSpec:
        return super().attention_spec._replace(scale=self.query_pre_attn_scalar**-0.5)

    @property
    def qk_norm(self) -> QKNormSpec:
        return QKNormSpec(self.rms_norm_eps, weight_offset=1.0)

    def rms_norm(self) -> RMSNorm:
        return RMSNorm(self.hidden_size, self.rms_norm_eps, offset=1.0)


class Gemma3(Gemma[Gemma3Config]):
    """Five local layers to each global one, with QK-norm. Every norm scales by 1 + weight."""

    config_type = Gemma3Config
