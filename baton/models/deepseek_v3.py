"""DeepSeek-V3, and the models that share its architecture, such as Kimi K2."""

from typing import Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.layers.attention import Attention, AttentionSpec
from baton.layers.mla import MlaSizes, MultiHeadLatentAttention
from baton.layers.mlp import FeedForward
from baton.layers.moe import Float32Gate, MoE, RoutingConfig
from baton.layers.norm import RMSNorm
from baton.layers.parameter import empty_parameter
from baton.layers.weight_loader import NamedLoaders, WeightLoader
from baton.models.base import NO_MTP_LAYER
from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder, DecoderLayer
from baton.models.mtp import MTP_LAYER_KEYS, MtpLayer


class DeepseekV3Config(DecoderConfig):
    """DeepSeek-V3's config.json."""

    model_types = ("deepseek_v3", "kimi_k2")
    ignored_keys = ("mlp_bias",)
    key_aliases = (("num_local_experts", "n_routed_experts"),)

    hidden_size: PositiveInt = 7168
    intermediate_size: PositiveInt = 18432
    num_hidden_layers: PositiveInt = 61
    num_attention_heads: PositiveInt = 128
    max_position_embeddings: PositiveInt = 4096
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = 256
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5
    num_nextn_predict_layers: NonNegativeInt | None = Field(1, validation_alias=MTP_LAYER_KEYS)
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    @property
    def mla_sizes(self) -> MlaSizes:
        return MlaSizes(*(getattr(self, key) for key in MlaSizes._fields))

    @property
    def attention_spec(self) -> AttentionSpec:
        return self.mla_sizes.attention_spec

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    @property
    def is_rope_interleaved(self) -> bool:
        return self.rope_interleave

    @property
    def softmax_scale(self) -> float:
        """1 / sqrt(qk_head_dim), times YaRN's factor on both the queries and the keys."""
        mscale = 0 if self.rope.rope_type == "default" else self.rope.mscale_all_dim or 0
        return float(self.mla_sizes.qk_head_dim**-0.5 * self.rope.yarn_mscale(mscale) ** 2)

    def check_sizes(self) -> None:
        self.mla_sizes.check()
        experts, groups = self.n_routed_experts, self.n_group
        if experts % groups or experts < 2 * groups:
            raise ValueError(f"n_group is {groups}; {experts} experts make no such equal groups")
        if self.topk_group > groups:
            raise ValueError(f"topk_group is {self.topk_group}, but n_group is {groups}")


class DeepseekGate(Float32Gate):
    """A gate with the bias of auxiliary-loss-free load balancing."""

    def __init__(self, hidden_size: int, num_experts: int) -> None:
        super().__init__(hidden_size, num_experts)
        self.e_score_correction_bias = empty_parameter(num_experts, dtype=torch.float32)

    def weight_loaders(self, path: str) -> NamedLoaders:
        yield from super().weight_loaders(path)
        yield f"{path}.e_score_correction_bias", WeightLoader.into(self.e_score_correction_bias)


class DeepseekMoE(MoE):
    """DeepSeekMoE: sigmoid affinity scores, group-limited routing, and shared experts."""

    gate: DeepseekGate

    def __init__(self, config: DeepseekV3Config) -> None:
        routing = RoutingConfig(
            config.num_experts_per_tok,
            use_sigmoid=True,
            renormalize=config.norm_topk_prob,
            scaling_factor=config.routed_scaling_factor,
            num_groups=config.n_group,
            topk_groups=config.topk_group,
        )
        gate = DeepseekGate(config.hidden_size, config.n_routed_experts)
        super().__init__(gate, routing, config.moe_intermediate_size, config.n_shared_experts)

    def correction_bias(self) -> Tensor:
        return self.gate.e_score_correction_bias


class DeepseekV3(Decoder[DeepseekV3Config]):
    """A decoder with multi-head latent attention, DeepSeekMoE and multi-token prediction."""

    config_type = DeepseekV3Config

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        # A checkpoint numbers its MTP layers on from the last decoder layer.
        depths = range(self.config.num_nextn_predict_layers or 0)
        self.optional_prefixes = tuple(f"layers.{len(self.layers) + depth}." for depth in depths)

    def build_attention(self, layer_index: int) -> Attention:
        config = self.config
        return MultiHeadLatentAttention(
            layer_index,
            config.mla_sizes,
            self.rope,
            config.hidden_size,
            softmax_scale=config.softmax_scale,
            bias=config.attention_bias,
        )

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        if layer_index < self.config.first_k_dense_replace:
            return super().build_feed_forward(layer_index)
        return DeepseekMoE(self.config)

    def add_mtp_layer(self) -> None:
        """Builds the first MTP layer. Its stored copies of the embeddings and head are not read."""
        config, index = self.config, len(self.layers)
        if not config.num_nextn_predict_layers:
            raise BatonError(NO_MTP_LAYER)
        layer = DecoderLayer(config, self.build_attention(index), self.build_feed_forward(index))
        final_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mtp_layer = mtp = MtpLayer.around(layer, final_norm)
        layer.enorm, layer.hnorm = mtp.embedding_norm, mtp.hidden_norm
        layer.eh_proj = mtp.projection
        layer.shared_head = nn.ModuleDict({"norm": final_norm})
        self.layers.append(layer)
