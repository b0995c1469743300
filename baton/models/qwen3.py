"""Qwen3."""

from pydantic import PositiveInt

from baton.layers.attention import Attention, GroupedQueryAttention
from baton.layers.qk_norm import QKNormSpec
from baton.layers.rope import RotaryEmbedding
from baton.models.decoder import Decoder
from baton.models.qwen2 import QwenConfig


class Qwen3Config(QwenConfig):
    """Qwen3's config.json."""

    model_types = ("qwen3",)
    ignored_keys = ("mlp_bias",)

    head_dim: PositiveInt = 128


def qwen3_attention(config: QwenConfig, rope: RotaryEmbedding, layer_index: int) -> Attention:
    return GroupedQueryAttention(
        layer_index,
        config.layer_spec(layer_index),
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
        return qwen3_attention(self.config, self.rope_of(layer_index), layer_index)
