"""GLM-4.5, 4.6 and 4.7, the language model of GLM-4.5V, and GLM-4.7-Flash."""

from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from baton.checkpoint.config import JsonObject
from baton.layers.qk_norm import QKNormSpec
from baton.models.config import PartialRotaryConfig
from baton.models.deepseek_moe import DeepseekMoEConfig, DeepseekMoEDecoder
from baton.models.deepseek_v3 import DeepseekV3, DeepseekV3Config


class Glm4MoeConfig(PartialRotaryConfig, DeepseekMoEConfig):
    """GLM-4.5's config.json."""

    model_types: ClassVar[tuple[str, ...]] = ("glm4_moe",)

    intermediate_size: PositiveInt = 10944
    num_hidden_layers: PositiveInt = 46
    num_attention_heads: PositiveInt = 96
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    use_qk_norm: bool = False
    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt = 1408
    n_routed_experts: PositiveInt = 128
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0

    @property
    def default_rotary_factor(self) -> float:
        return 0.5

    @property
    def output_bias(self) -> bool:
        return False

    @property
    def qk_norm(self) -> QKNormSpec | None:
        return QKNormSpec(self.rms_norm_eps) if self.use_qk_norm else None


class Glm4Moe(DeepseekMoEDecoder[Glm4MoeConfig]):
    """DeepSeek-V3's experts and MTP layer, with grouped-query attention and partial RoPE."""

    config_type: type[Glm4MoeConfig] = Glm4MoeConfig


class Glm4vMoeConfig(Glm4MoeConfig):
    """The `text_config` of GLM-4.5V. For text, its three-dimensional RoPE is the ordinary one."""

    model_types = ("glm4v_moe_text", "Glm4vMoe_text")

    max_position_embeddings: PositiveInt = 65536
    attention_bias: bool = True
    use_qk_norm: Literal[False] = False


class Glm4vMoe(Glm4Moe):
    """GLM-4.5V's language model."""

    config_type = Glm4vMoeConfig


class Glm4MoeLiteConfig(DeepseekV3Config):
    """GLM-4.7-Flash's config.json."""

    model_types = ("glm4_moe_lite",)
    ignored_keys = ("mlp_bias", "first_k_dense_replace")
    key_aliases = (*DeepseekV3Config.key_aliases, ("head_dim", "qk_rope_head_dim"))

    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 10240
    num_hidden_layers: PositiveInt = 47
    num_attention_heads: PositiveInt = 20
    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    moe_intermediate_size: PositiveInt = 1536
    n_routed_experts: PositiveInt = 64
    num_experts_per_tok: PositiveInt = 4
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.8
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def has_experts(self, layer_index: int) -> bool:
        kinds = self.mlp_layer_types or ["dense"]  # the layers after these have experts
        return layer_index >= len(kinds) or kinds[layer_index] == "sparse"

    def effective_config(self) -> JsonObject:
        dense = [index for index in range(self.num_hidden_layers) if not self.has_experts(index)]
        return super().effective_config() | {"mlp_layer_types": [*dense]}


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash, which has DeepSeek-V3's architecture."""

    config_type = Glm4MoeLiteConfig
