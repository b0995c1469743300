"""MiniMax-M2, and its successors M2.1 to M2.7."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from baton.layers.mlp import FeedForward
from baton.layers.moe import RoutingConfig
from baton.layers.qk_norm import QKNormSpec
from baton.models.config import PartialRotaryConfig
from baton.models.decoder import Decoder
from baton.models.deepseek_moe import DeepseekGate, DeepseekMoE
from baton.models.mixtral import MIXTRAL_RENAMES


class MiniMaxM2Config(PartialRotaryConfig):
    """MiniMax-M2's config.json."""

    model_types = ("minimax_m2",)
    ignored_keys = ("attention_bias", "mlp_bias")
    key_aliases = (("num_experts", "num_local_experts"),)

    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 1536
    num_hidden_layers: PositiveInt = 62
    num_attention_heads: PositiveInt = 48
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt = 128
    max_position_embeddings: PositiveInt = 196608
    rope_theta: PositiveFloat = 5_000_000.0
    rotated_dims: PositiveInt | None = Field(None, validation_alias="rotary_dim", exclude=True)
    num_local_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    # The published configs have these, which transformers does not read.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    shared_intermediate_size: Literal[0] = 0
    attn_type_list: list[Literal[1]] | None = Field(None, exclude=True)  # 0 is linear attention

    @property
    def default_rotary_factor(self) -> float:
        return (self.rotated_dims or self.head_dim) / self.head_dim

    @property
    def qk_norm(self) -> QKNormSpec:
        return QKNormSpec(self.rms_norm_eps, across_heads=True)


class MiniMaxM2(Decoder[MiniMaxM2Config]):
    """Attention with one QK-norm across all heads and partial RoPE, and sigmoid-routed experts."""

    config_type = MiniMaxM2Config
    weight_renames = (*MIXTRAL_RENAMES, (".mlp.e_score_", ".mlp.gate.e_score_"))

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        config = self.config
        gate = DeepseekGate(config.hidden_size, config.num_local_experts)
        routing = RoutingConfig(config.num_experts_per_tok, use_sigmoid=True)
        return DeepseekMoE(gate, routing, config.intermediate_size)
