"""Qwen2 and Qwen2.5: Llama with a bias on the query, key and value projections."""

from typing import Literal

from pydantic import PositiveInt

from baton.models.llama import Decoder, LlamaConfig


class Qwen2Config(LlamaConfig):
    model_types = ("qwen2",)
    unread = ("attention_bias", "mlp_bias", "sliding_window")

    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: Literal[False] = False

    @property
    def qkv_bias(self) -> bool:
        return True


class Qwen2(Decoder[Qwen2Config]):
    config_type = Qwen2Config
