"""Granite 4: dense or with experts, and with Mamba-2 layers or attention alone."""

from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.layers.mlp import FeedForward, FusedGatedMLP
from baton.layers.moe import Gate, MoE, RoutingConfig
from baton.layers.recurrent import RecurrentSpec
from baton.layers.recurrent_blocks import Mamba2
from baton.models.decoder import Mixer
from baton.models.granite import Granite, GraniteConfig
from baton.models.hybrid import NO_TIME_STEP_LIMIT, HybridConfig, TimeStepLimit

_EXPERT_RENAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".mlp.input_linear.weight", ".mlp.experts.gate_up_proj"),
    (".mlp.output_linear.weight", ".mlp.experts.down_proj"),
    (".router.layer.", ".gate."),  # in a file
    (".router.", ".gate."),  # in a trainer
    (".shared_mlp.", ".mlp.shared_experts."),
)


class Granite4Config(HybridConfig, GraniteConfig):
    """Granite 4's config.json."""

    model_types = ("granitemoehybrid",)
    ignored_keys = ("mlp_bias",)
    key_aliases = (("layers_block_type", "layer_types"),)

    position_embedding_type: Literal["rope", "nope"] | None = None
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: PositiveInt = 1024
    mamba_expand: PositiveInt = 2
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: Literal[1] = 1  # with more, transformers' norm would still take all heads
    mamba_d_state: PositiveInt = 256
    mamba_d_head: PositiveInt | Literal["auto"] = "auto"
    mamba_d_conv: PositiveInt = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: TimeStepLimit | None = None

    def has_rope(self, layer_index: int) -> bool:
        return self.position_embedding_type == "rope"

    @property
    def recurrent_spec(self) -> RecurrentSpec:
        head_dim = self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return RecurrentSpec(
            self.mamba_n_heads, self.mamba_n_groups, self.mamba_d_state, head_dim, self.mamba_d_conv
        )

    def check_sizes(self) -> None:
        super().check_sizes()
        if self.num_local_experts and not self.num_experts_per_tok:
            raise ValueError(f"num_experts_per_tok is 0, with {self.num_local_experts} experts")
        if not any(map(self.is_recurrent, range(self.num_hidden_layers))):
            return
        spec, size = self.recurrent_spec, self.mamba_expand * self.hidden_size
        if size % spec.heads or self.mamba_d_head not in ("auto", spec.value_dim):
            raise ValueError(
                f"mamba_expand * hidden_size is {size}, which is not mamba_n_heads ({spec.heads}) "
                f"times mamba_d_head ({self.mamba_d_head})"
            )
        spec.check()

    def effective_config(self) -> JsonObject:
        resolved: JsonObject = {
            "mamba_d_head": self.recurrent_spec.value_dim,
            "time_step_limit": [*(self.time_step_limit or NO_TIME_STEP_LIMIT)],
            "position_embedding_type": self.position_embedding_type or "nope",
        }
        return super().effective_config() | resolved


class Granite4(Granite):
    """Granite 3 with Mamba-2 in place of most attention, and a shared MLP beside any experts."""

    config_type = Granite4Config
    config: Granite4Config

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        has_experts = self.config.num_local_experts
        self.weight_renames += _EXPERT_RENAMES if has_experts else ((".shared_mlp.", ".mlp."),)
        self.weight_renames += ((".output_linear", ".down_proj"),)

    def build_attention(self, layer_index: int) -> Mixer:
        config = self.config
        if not config.is_recurrent(layer_index):
            return super().build_attention(layer_index)
        return Mamba2(
            layer_index,
            config.recurrent_spec,
            config.hidden_size,
            config.rms_norm_eps,
            time_step_limit=config.time_step_limit or NO_TIME_STEP_LIMIT,
            conv_bias=config.mamba_conv_bias,
            bias=config.mamba_proj_bias,
        )

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        config = self.config
        shared = FusedGatedMLP(config.hidden_size, config.shared_intermediate_size, "input_linear")
        if not config.num_local_experts:
            return shared
        gate = Gate(config.hidden_size, config.num_local_experts)
        moe = MoE(gate, RoutingConfig(config.num_experts_per_tok), config.intermediate_size)
        moe.shared_experts = shared
        return moe
