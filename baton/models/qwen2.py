"""Qwen2 and Qwen2.5: Llama with a bias on the query, key and value projections."""

from typing import Literal

from baton.models.llama import Decoder, LlamaConfig


class Qwen2Config(LlamaConfig):
    use_sliding_window: Literal[False] = False

    @property
    def qkv_bias(self) -> bool:
        return True


class Qwen2(Decoder[Qwen2Config]):
    config_type = Qwen2Config
