"""DeepSeek-V3, and Kimi-K2, which has its architecture."""

from typing import ClassVar

from pydantic import PositiveInt

from baton.layers.attention import AttentionSpec
from baton.layers.mla import MlaSizes, MultiHeadLatentAttention
from baton.models.decoder import Mixer
from baton.models.deepseek_moe import DeepseekMoEConfig, DeepseekMoEDecoder


class DeepseekV3Config(DeepseekMoEConfig):
    """DeepSeek-V3's config.json."""

    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "kimi_k2")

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


class DeepseekV3(DeepseekMoEDecoder[DeepseekV3Config]):
    """A decoder with multi-head latent attention, DeepSeekMoE and multi-token prediction."""

    config_type: type[DeepseekV3Config] = DeepseekV3Config

    def build_attention(self, layer_index: int) -> Mixer:
        config = self.config
        return MultiHeadLatentAttention(
            layer_index,
            config.mla_sizes,
            self.rope_of(layer_index),
            config.hidden_size,
            softmax_scale=config.softmax_scale,
            bias=config.attention_bias,
        )
