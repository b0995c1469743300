"""Qwen3: Llama with an RMS norm on each query and key head."""

from typing import Literal

from pydantic import PositiveInt

from baton.kernels.metadata import QKNorm
from baton.layers.linear import RMSNorm
from baton.models.llama import Attention, Decoder, LlamaConfig


class Qwen3Config(LlamaConfig):
    model_types = ("qwen3",)
    unread = ("mlp_bias", "sliding_window")

    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    head_dim: PositiveInt = 128
    use_sliding_window: Literal[False] = False


class NormedAttention(Attention):
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.q_norm = RMSNorm(config.kv_spec.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(config.kv_spec.head_dim, config.rms_norm_eps)

    def head_norm(self) -> QKNorm:
        return QKNorm(self.q_norm.weight, self.k_norm.weight, self.q_norm.eps)


class Qwen3(Decoder[Qwen3Config]):
    config_type = Qwen3Config

    def attention(self, layer: int) -> NormedAttention:
        return NormedAttention(self.config, layer)
