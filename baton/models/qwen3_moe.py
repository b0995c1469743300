"""Qwen3-MoE."""

from pydantic import PositiveInt

from baton.checkpoint.config import JsonObject
from baton.layers.mlp import FeedForward
from baton.layers.moe import Experts, Gate, MoE, RoutingConfig
from baton.layers.qk_norm import QKNormSpec
from baton.models.decoder import Decoder
from baton.models.qwen2 import QwenConfig


class Qwen3MoeConfig(QwenConfig):
    """Qwen3-MoE's config.json."""

    model_types = ("qwen3_moe",)
    ignored_keys = ("mlp_bias", "max_window_layers")
    key_aliases = (("num_local_experts", "num_experts"),)

    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 4
    num_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    @property
    def qk_norm(self) -> QKNormSpec:
        return QKNormSpec(self.rms_norm_eps)

    def is_sliding(self, layer_index: int) -> bool:
        return True  # whatever `layer_types` says, as in transformers

    def effective_config(self) -> JsonObject:
        dense_layers = sorted(self.mlp_only_layers or ())
        return super().effective_config() | {"mlp_only_layers": [*dense_layers]}

    def has_experts(self, layer_index: int) -> bool:
        is_sparse_step = (layer_index + 1) % self.decoder_sparse_step == 0
        return is_sparse_step and layer_index not in (self.mlp_only_layers or ())


class Qwen3Moe(Decoder[Qwen3MoeConfig]):
    """Qwen3 with experts, which are routed by the top-k of a softmax."""

    config_type: type[Qwen3MoeConfig] = Qwen3MoeConfig
    experts_type: type[Experts] = Experts

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        config = self.config
        if not config.has_experts(layer_index):
            return super().build_feed_forward(layer_index)
        routing = RoutingConfig(config.num_experts_per_tok, renormalize=config.norm_topk_prob)
        gate = Gate(config.hidden_size, config.num_experts)
        return MoE(gate, routing, config.moe_intermediate_size, experts_type=self.experts_type)
