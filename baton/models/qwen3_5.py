"""The language model of Qwen3.5, dense and with experts. Qwen3.6 has the same architecture."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from baton.core.errors import BatonError
from baton.layers.gated_attention import GatedAttention
from baton.layers.mlp import FeedForward
from baton.layers.moe import Gate, GatedSharedMoE, RoutingConfig
from baton.layers.norm import RMSNorm
from baton.layers.qk_norm import QKNormSpec
from baton.layers.recurrent import RecurrentSpec
from baton.layers.recurrent_blocks import GatedDeltaNet
from baton.models.base import NO_MTP_LAYER
from baton.models.config import PartialRotaryConfig
from baton.models.decoder import Decoder, DecoderLayer, Mixer
from baton.models.hybrid import HybridConfig, LayerType
from baton.models.mtp import MtpLayer


class Qwen3_5Config(PartialRotaryConfig, HybridConfig):
    """The `text_config` of dense Qwen3.5. For text, its M-RoPE is the ordinary RoPE."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    ignored_keys = ("mlp_bias",)

    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt = 256
    max_position_embeddings: PositiveInt = 32768
    layer_types: list[LayerType] | None = None
    full_attention_interval: PositiveInt = Field(4, exclude=True)
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = Field("silu", exclude=True)
    mtp_num_hidden_layers: NonNegativeInt = Field(1, exclude=True)
    mtp_use_dedicated_embeddings: Literal[False] = False

    def is_recurrent_by_default(self, layer_index: int) -> bool:
        return (layer_index + 1) % self.full_attention_interval != 0

    @property
    def recurrent_spec(self) -> RecurrentSpec:
        return RecurrentSpec(
            self.linear_num_value_heads,
            self.linear_num_key_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_conv_kernel_dim,
        )

    @property
    def default_rotary_factor(self) -> float:
        return 0.25

    @property
    def qk_norm(self) -> QKNormSpec:
        return QKNormSpec(self.rms_norm_eps, weight_offset=1.0)

    def rms_norm(self) -> RMSNorm:
        return RMSNorm(self.hidden_size, self.rms_norm_eps, offset=1.0)

    def check_sizes(self) -> None:
        super().check_sizes()
        self.recurrent_spec.check()


class Qwen3_5(Decoder[Qwen3_5Config]):
    """Three layers of Gated DeltaNet to each of gated attention, and an MTP layer."""

    config_type: type[Qwen3_5Config] = Qwen3_5Config
    recurrent_type: type[GatedDeltaNet] = GatedDeltaNet
    optional_prefixes = ("mtp.",)
    weight_renames = (
        ("model.language_model.", "model."),  # a checkpoint without the tower may keep this
        # The MTP layer is stored outside `model`, and a list of unquantized modules names it so.
        ("model.mtp.", "mtp."),
        ("mtp.", "model.mtp."),
    )

    def build_attention(self, layer_index: int) -> Mixer:
        config = self.config
        if not config.is_recurrent(layer_index):
            return self._gated_attention(layer_index)
        return self.recurrent_type(
            layer_index, config.recurrent_spec, config.hidden_size, config.rms_norm_eps
        )

    def _gated_attention(self, layer_index: int) -> GatedAttention:
        config = self.config
        return GatedAttention(
            layer_index,
            config.layer_spec(layer_index),
            self.rope_of(layer_index),
            config.hidden_size,
            bias=config.attention_bias,
            qk_norm=config.qk_norm,
        )

    def add_mtp_layer(self) -> None:
        if not self.config.mtp_num_hidden_layers:
            raise BatonError(NO_MTP_LAYER)
        # MTP layers are numbered on their own, so the first has the feed-forward block of layer 0.
        blocks = self._gated_attention(len(self.layers)), self.build_feed_forward(0)
        layer = DecoderLayer(self.config, *blocks)
        self.mtp_layer = mtp = MtpLayer.around(layer, self.config.rms_norm())
        self.mtp = nn.ModuleDict(
            {
                "pre_fc_norm_embedding": mtp.embedding_norm,
                "pre_fc_norm_hidden": mtp.hidden_norm,
                "fc": mtp.projection,
                "layers": nn.ModuleList([layer]),
                "norm": mtp.final_norm,
            }
        )


class Qwen3_5MoeConfig(Qwen3_5Config):
    """The `text_config` of Qwen3.5 with experts."""

    model_types = ("qwen3_5_moe_text",)

    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 40
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    def has_experts(self, layer_index: int) -> bool:
        return True

    @property
    def routing(self) -> RoutingConfig:
        return RoutingConfig(self.num_experts_per_tok)


class Qwen3_5Moe(Qwen3_5):
    """Qwen3.5 with experts, and a shared expert that has a gate."""

    config_type = Qwen3_5MoeConfig
    config: Qwen3_5MoeConfig

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        config = self.config
        if not config.has_experts(layer_index):
            return super().build_feed_forward(layer_index)
        gate = Gate(config.hidden_size, config.num_experts)
        sizes = config.moe_intermediate_size, config.shared_expert_intermediate_size
        return GatedSharedMoE(gate, config.routing, *sizes)
