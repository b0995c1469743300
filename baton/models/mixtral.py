"""Mixtral."""

from pydantic import PositiveFloat, PositiveInt

from baton.layers.mlp import FeedForward
from baton.layers.moe import Gate, MoE, RoutingConfig
from baton.models.decoder import Decoder
from baton.models.mistral import MistralConfig

MIXTRAL_RENAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".w1", ".gate_proj"),
    (".w2", ".down_proj"),
    (".w3", ".up_proj"),
)


class MixtralConfig(MistralConfig):
    """Mixtral's config.json."""

    model_types = ("mixtral",)
    key_aliases = (("num_experts", "num_local_experts"),)

    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1_000_000.0
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def is_sliding(self, layer_index: int) -> bool:
        return True  # whatever `layer_types` says, as in transformers


class Mixtral(Decoder[MixtralConfig]):
    """Mistral with experts, which are weighted by a softmax over the top-k logits."""

    config_type = MixtralConfig
    weight_renames = MIXTRAL_RENAMES

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        config = self.config
        gate = Gate(config.hidden_size, config.num_local_experts)
        return MoE(gate, RoutingConfig(config.num_experts_per_tok), config.intermediate_size)
