"""Qwen3."""

from typing import Literal

from pydantic import PositiveInt

from baton.layers.attention import Attention, GroupedQueryAttention
from baton.layers.qk_norm import QKNormSpec
from baton.layers.rope import RotaryEmbedding
from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder


class Qwen3Config(DecoderConfig):
    """Qwen3's config.json."""

    model_types = ("qwen3",)
    ignored_keys = ("mlp_bias", "sliding_window")

    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    head_dim: PositiveInt = 128
    use_sliding_window: Literal[False] = False


def qwen3_attention(config: DecoderConfig, rope: RotaryEmbedding, layer_index: int) -> Attention:
    return GroupedQueryAttention(
        layer_index,
        config.attention_spec,
        rope,
        config.hidden_size,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=QKNormSpec(config.rms_norm_eps),
    )


class Qwen3(Decoder[Qwen3Config]):
    """Llama with QK-norm: an RMS norm on each query and key head."""

    config_type = Qwen3Config

    def build_attention(self, layer_index: int) -> Attention:
        return qwen3_attention(self.config, self.rope, layer_index)
