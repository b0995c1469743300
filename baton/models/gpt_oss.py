"""gpt-oss."""

from pydantic import PositiveFloat, PositiveInt

from baton.layers.attention import AttentionSpec
from baton.layers.mlp import FeedForward, GateActivation
from baton.layers.moe import Gate, InterleavedExperts, MoE, RoutingConfig
from baton.layers.rope import RopeConfig
from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder

_DEFAULT_ROPE = RopeConfig(
    rope_type="yarn", factor=32.0, truncate=False, original_max_position_embeddings=4096
)


class GptOssConfig(DecoderConfig):
    """gpt-oss's config.json."""

    model_types = ("gpt_oss",)
    ignored_keys = ("mlp_bias",)
    key_aliases = (("num_experts", "num_local_experts"),)
    has_windows = True

    hidden_size: PositiveInt = 2880
    intermediate_size: PositiveInt = 2880
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = True
    rope_theta: PositiveFloat = 150_000.0
    sliding_window: PositiveInt | None = 128
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    def is_sliding_by_default(self, layer_index: int) -> bool:
        return layer_index % 2 == 0

    @property
    def attention_spec(self) -> AttentionSpec:
        return super().attention_spec._replace(has_sinks=True)

    @property
    def rope(self) -> RopeConfig:
        return self.rope_scaling or self.rope_parameters or _DEFAULT_ROPE


class GptOss(Decoder[GptOssConfig]):
    """Attention with sinks, which is banded in every other layer, and experts with biases."""

    config_type = GptOssConfig
    overflows_float16 = True
    weight_renames = ((".router.", ".gate."),)

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        config = self.config
        clamped_swiglu = GateActivation(
            config.swiglu_alpha, up_offset=1.0, limit=config.swiglu_limit
        )
        return MoE(
            Gate(config.hidden_size, config.num_local_experts, bias=True),
            RoutingConfig(config.num_experts_per_tok),
            config.intermediate_size,
            activation=clamped_swiglu,
            experts_type=InterleavedExperts,
        )
