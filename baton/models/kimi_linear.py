"""Kimi-Linear."""

from typing import Literal

import torch
from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from baton.checkpoint.config import JsonObject
from baton.layers.recurrent import RecurrentSpec
from baton.layers.recurrent_blocks import KimiDeltaAttention
from baton.layers.rope import RotaryEmbedding
from baton.models.decoder import Mixer
from baton.models.deepseek_v3 import DeepseekV3, DeepseekV3Config
from baton.models.hybrid import HybridConfig
from baton.models.mixtral import MIXTRAL_RENAMES


class LinearAttentionConfig(BaseModel, extra="forbid"):
    """The `linear_attn_config` of Moonshot's own config.json. It counts layers from 1."""

    kda_layers: list[PositiveInt] | None = None
    full_attn_layers: list[PositiveInt] | None = None
    num_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    short_conv_kernel_size: PositiveInt | None = None


class KimiLinearConfig(HybridConfig, DeepseekV3Config):
    """Kimi-Linear's config.json, as Moonshot or transformers writes it."""

    model_types = ("kimi_linear",)
    ignored_keys = (
        *("mlp_bias", "head_dim", "rope_theta", "rope_scaling", "rope_parameters"),
        "rope_interleave",
    )
    key_aliases = (
        ("num_experts", "n_routed_experts"),
        ("num_local_experts", "n_routed_experts"),
        ("num_experts_per_token", "num_experts_per_tok"),
        ("num_shared_experts", "n_shared_experts"),
        ("num_expert_group", "n_group"),
        ("moe_renormalize", "norm_topk_prob"),
        ("moe_router_activation_func", "scoring_func"),
    )

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 27
    num_attention_heads: PositiveInt = 32
    max_position_embeddings: PositiveInt = Field(
        1048576, validation_alias=AliasChoices("max_position_embeddings", "model_max_length")
    )
    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt | None = None
    mla_use_nope: Literal[True] = True
    mla_use_output_gate: Literal[False] = False
    first_k_dense_replace: NonNegativeInt = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: PositiveInt = 1024
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 2.446
    num_nextn_predict_layers: Literal[0] | None = 0
    linear_attn_config: LinearAttentionConfig = LinearAttentionConfig()  # overrules these three
    linear_num_heads: PositiveInt = 32
    linear_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4

    def is_recurrent_by_default(self, layer_index: int) -> bool:
        own = self.linear_attn_config
        if own.kda_layers is None or own.full_attn_layers is None:
            return layer_index == 0 or layer_index % 4 != 0
        return layer_index + 1 not in own.full_attn_layers or layer_index + 1 in own.kda_layers

    def has_experts(self, layer_index: int) -> bool:
        if layer_index >= len(kinds := self.mlp_layer_types or []):
            return super().has_experts(layer_index)
        return kinds[layer_index] == "sparse"

    @property
    def recurrent_spec(self) -> RecurrentSpec:
        own = self.linear_attn_config
        heads, dim = own.num_heads or self.linear_num_heads, own.head_dim or self.linear_head_dim
        width = own.short_conv_kernel_size or self.linear_conv_kernel_dim
        return RecurrentSpec(heads, heads, dim, dim, width)

    def rotary_embedding(self, max_len: int, device: torch.device) -> RotaryEmbedding:
        """There is no RoPE, so every position has the angles of position 0."""
        rope = super().rotary_embedding(1, device)
        return rope._replace(cos_sin=rope.cos_sin.repeat(max_len, 1, 1))

    def check_sizes(self) -> None:
        super().check_sizes()
        self.recurrent_spec.check()

    def effective_config(self) -> JsonObject:
        spec, layers = self.recurrent_spec, range(self.num_hidden_layers)
        resolved: JsonObject = {
            "linear_attn_config": None,
            "linear_num_heads": spec.heads,
            "linear_head_dim": spec.key_dim,
            "linear_conv_kernel_dim": spec.conv_width,
            "first_k_dense_replace": None,
            "mlp_layer_types": [index for index in layers if not self.has_experts(index)],
        }
        return super().effective_config() | resolved


class KimiLinear(DeepseekV3):
    """Three layers of Kimi Delta Attention to each of latent attention, with DeepSeekMoE."""

    config_type = KimiLinearConfig
    config: KimiLinearConfig
    weight_renames = (*MIXTRAL_RENAMES, (".self_attn.forget_gate.", ".self_attn."))  # in a trainer

    def build_attention(self, layer_index: int) -> Mixer:
        config = self.config
        if not config.is_recurrent(layer_index):
            return super().build_attention(layer_index)
        return KimiDeltaAttention(
            layer_index, config.recurrent_spec, config.hidden_size, config.rms_norm_eps
        )
