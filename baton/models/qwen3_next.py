"""Qwen3-Next and Qwen3-Coder-Next."""

from pydantic import PositiveInt

from baton.checkpoint.config import JsonObject
from baton.layers.moe import RoutingConfig
from baton.layers.recurrent_blocks import InterleavedGatedDeltaNet
from baton.models.qwen3_5 import Qwen3_5Moe, Qwen3_5MoeConfig


class Qwen3NextConfig(Qwen3_5MoeConfig):
    """Qwen3-Next's config.json."""

    model_types = ("qwen3_next",)

    intermediate_size: PositiveInt = 5632
    num_hidden_layers: PositiveInt = 48
    num_experts: PositiveInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def has_experts(self, layer_index: int) -> bool:
        is_sparse_step = (layer_index + 1) % self.decoder_sparse_step == 0
        return is_sparse_step and layer_index not in (self.mlp_only_layers or ())

    @property
    def routing(self) -> RoutingConfig:
        return RoutingConfig(self.num_experts_per_tok, renormalize=self.norm_topk_prob)

    def effective_config(self) -> JsonObject:
        dense_layers = sorted(self.mlp_only_layers or ())
        return super().effective_config() | {"mlp_only_layers": [*dense_layers]}


class Qwen3Next(Qwen3_5Moe):
    """The architecture of Qwen3.5 with experts, whose recurrent layers are stored another way."""

    config_type = Qwen3NextConfig
    recurrent_type = InterleavedGatedDeltaNet
