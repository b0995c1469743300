"""ERNIE 4.5, dense and with experts."""

from typing import Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from baton.checkpoint.config import JsonObject
from baton.core.errors import BatonError
from baton.layers.mlp import FeedForward
from baton.layers.moe import Float32Gate, MoE, RoutingConfig
from baton.layers.parameter import empty_parameter
from baton.models.base import NO_MTP_LAYER
from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder, DecoderLayer
from baton.models.mtp import MTP_LAYER_KEYS, MtpLayer


class ErnieConfig(DecoderConfig):
    """The config.json of dense ERNIE 4.5."""

    model_types = ("ernie4_5",)

    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 18
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 2
    max_position_embeddings: PositiveInt = 131072
    head_dim: PositiveInt | None = 128
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 500_000.0
    tie_word_embeddings: bool = True
    attention_bias: bool = Field(False, validation_alias="use_bias")
    mlp_bias: bool = Field(False, validation_alias="use_bias")

    @property
    def is_rope_interleaved(self) -> bool:
        return True


class Ernie(Decoder[ErnieConfig]):
    """Llama with interleaved RoPE."""

    config_type = ErnieConfig


class ErnieMoeConfig(ErnieConfig):
    """The config.json of ERNIE 4.5 with experts."""

    model_types = ("ernie4_5_moe",)
    key_aliases = (("num_experts", "moe_num_experts"), ("num_experts_per_tok", "moe_k"))

    hidden_size: PositiveInt = 2560
    intermediate_size: PositiveInt = 12288
    num_hidden_layers: PositiveInt = 28
    num_attention_heads: PositiveInt = 20
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    moe_num_experts: PositiveInt = 64
    moe_k: PositiveInt = 6
    moe_intermediate_size: PositiveInt = 1536
    moe_num_shared_experts: NonNegativeInt = 2
    moe_layer_start_index: NonNegativeInt = 1
    moe_layer_end_index: int = Field(-1, ge=-1)
    moe_layer_interval: PositiveInt = 1
    moe_norm_min: PositiveFloat = 1e-12
    num_nextn_predict_layers: NonNegativeInt | None = Field(0, validation_alias=MTP_LAYER_KEYS)
    moe_gate_act: Literal["softmax"] = "softmax"
    moe_use_aux_free: Literal[True] = True
    use_bias: Literal[False] = False

    def effective_config(self) -> JsonObject:
        end, last = self.moe_layer_end_index, self.num_hidden_layers - 1
        return super().effective_config() | {
            "moe_layer_end_index": end if 0 <= end < last else last
        }

    def has_experts(self, layer_index: int) -> bool:
        end = self.moe_layer_end_index if self.moe_layer_end_index >= 0 else self.num_hidden_layers
        is_in_range = self.moe_layer_start_index <= layer_index <= end
        return is_in_range and (layer_index + 1) % self.moe_layer_interval == 0


class ErnieMoeBlock(MoE):
    """ERNIE's experts: softmax routing with a load-balancing bias, and shared experts."""

    def __init__(self, config: ErnieMoeConfig) -> None:
        gate = Float32Gate(config.hidden_size, config.moe_num_experts)
        routing = RoutingConfig(config.moe_k, min_weight_sum=config.moe_norm_min)
        super().__init__(gate, routing, config.moe_intermediate_size, config.moe_num_shared_experts)
        bias = empty_parameter(1, config.moe_num_experts, dtype=torch.float32)
        self.moe_statics = nn.Module()  # checkpoints store the bias under this name
        self.moe_statics.register_parameter("e_score_correction_bias", bias)

    def correction_bias(self) -> Tensor:
        return self.moe_statics.get_parameter("e_score_correction_bias")[0]


class ErnieMoe(Decoder[ErnieMoeConfig]):
    """ERNIE 4.5 with experts in most layers, and optionally a multi-token prediction layer."""

    config_type = ErnieMoeConfig
    optional_prefixes = ("mtp_",)
    weight_renames = ((".gate.moe_statics.", ".moe_statics."),)  # in a trainer

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        if self.config.has_experts(layer_index):
            return ErnieMoeBlock(self.config)
        return super().build_feed_forward(layer_index)

    def add_mtp_layer(self) -> None:
        if not self.config.num_nextn_predict_layers:
            raise BatonError(NO_MTP_LAYER)
        # MTP layers are numbered on their own, so the first has the feed-forward block of layer 0.
        attention = self.build_attention(len(self.layers))
        layer = DecoderLayer(self.config, attention, self.build_feed_forward(0))
        self.mtp_layer = mtp = MtpLayer.around(layer, final_norm=self.norm)
        self.mtp_emb_norm = nn.ModuleList([mtp.embedding_norm])
        self.mtp_hidden_norm = nn.ModuleList([mtp.hidden_norm])
        self.mtp_linear_proj = nn.ModuleList([mtp.projection])
        self.mtp_block = nn.ModuleList([layer])
