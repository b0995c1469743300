"""Qwen2 and Qwen2.5."""

from typing import Literal

from pydantic import PositiveInt

from baton.layers.attention import Attention, GroupedQueryAttention
from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder


class Qwen2Config(DecoderConfig):
    """Qwen2's config.json."""

    model_types = ("qwen2",)
    ignored_keys = ("attention_bias", "mlp_bias", "sliding_window")

    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: Literal[False] = False


class Qwen2(Decoder[Qwen2Config]):
    """Llama with a bias on the query, key and value projections."""

    config_type = Qwen2Config

    def build_attention(self, layer_index: int) -> Attention:
        config = self.config
        return GroupedQueryAttention(
            layer_index, config.attention_spec, self.rope, config.hidden_size, qkv_bias=True
        )
