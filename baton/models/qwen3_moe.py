"""Qwen3-MoE: Qwen3's attention, and experts that a softmax chooses."""

from typing import Literal

from pydantic import PositiveInt

from baton.checkpoint.config import JsonObject
from baton.kernels.metadata import RoutingConfig
from baton.layers.linear import Linear, SwiGLU
from baton.layers.moe import MoE
from baton.models.llama import Decoder, LlamaConfig
from baton.models.qwen3 import NormedAttention


class Qwen3MoeConfig(LlamaConfig):
    model_types = ("qwen3_moe",)
    unread = ("mlp_bias", "sliding_window")
    synonyms = (("num_local_experts", "num_experts"),)

    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    num_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    use_sliding_window: Literal[False] = False

    def effective_config(self) -> JsonObject:
        return super().effective_config() | {
            "mlp_only_layers": [*sorted(self.mlp_only_layers or ())]
        }


class Qwen3Moe(Decoder[Qwen3MoeConfig]):
    config_type = Qwen3MoeConfig

    def attention(self, layer: int) -> NormedAttention:
        return NormedAttention(self.config, layer)

    def feed_forward(self, layer: int) -> SwiGLU | MoE:
        config = self.config
        if layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step:
            return super().feed_forward(layer)
        gate = Linear(config.hidden_size, config.num_experts, bias=False)
        routing = RoutingConfig(config.num_experts_per_tok, normalizes=config.norm_topk_prob)
        return MoE(gate, routing, config.moe_intermediate_size)
