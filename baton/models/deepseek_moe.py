"""DeepSeekMoE and DeepSeek-V3's prediction layer, which GLM has too."""

from typing import ClassVar, Literal, Self, TypeVar

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.layers.mlp import FeedForward
from baton.layers.moe import Float32Gate, MoE, RoutingConfig
from baton.layers.parameter import empty_parameter
from baton.layers.weight_loader import NamedLoaders, WeightLoader
from baton.models.base import NO_MTP_LAYER
from baton.models.config import DecoderConfig
from baton.models.decoder import Decoder, DecoderLayer
from baton.models.mtp import MTP_LAYER_KEYS, MtpLayer


class DeepseekMoEConfig(DecoderConfig):
    """The keys of config.json for the experts, with DeepSeek-V3's defaults."""

    ignored_keys: ClassVar[tuple[str, ...]] = ("mlp_bias",)
    key_aliases: ClassVar[tuple[tuple[str, str], ...]] = (
        ("num_local_experts", "n_routed_experts"),
    )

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

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        experts, groups = self.n_routed_experts, self.n_group
        if experts % groups or experts < 2 * groups:
            raise ValueError(f"n_group is {groups}; {experts} experts make no such equal groups")
        if self.topk_group > groups:
            raise ValueError(f"topk_group is {self.topk_group}, but n_group is {groups}")
        return self

    def has_experts(self, layer_index: int) -> bool:
        return layer_index >= self.first_k_dense_replace

    @property
    def routing(self) -> RoutingConfig:
        return RoutingConfig(
            self.num_experts_per_tok,
            use_sigmoid=True,
            renormalize=self.norm_topk_prob,
            scaling_factor=self.routed_scaling_factor,
            num_groups=self.n_group,
            topk_groups=self.topk_group,
        )


class DeepseekGate(Float32Gate):
    """A gate with the bias of auxiliary-loss-free load balancing."""

    def __init__(self, hidden_size: int, num_experts: int) -> None:
        super().__init__(hidden_size, num_experts)
        self.e_score_correction_bias = empty_parameter(num_experts, dtype=torch.float32)

    def weight_loaders(self, path: str) -> NamedLoaders:
        yield from super().weight_loaders(path)
        yield f"{path}.e_score_correction_bias", WeightLoader.into(self.e_score_correction_bias)


class DeepseekMoE(MoE):
    """Experts that are selected with the bias of a `DeepseekGate`."""

    gate: DeepseekGate

    def correction_bias(self) -> Tensor:
        return self.gate.e_score_correction_bias


ConfigT = TypeVar("ConfigT", bound=DeepseekMoEConfig)


class DeepseekMoEDecoder(Decoder[ConfigT]):
    """A decoder with sigmoid, group-limited routing, shared experts and multi-token prediction."""

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        # A checkpoint numbers its MTP layers on from the last decoder layer.
        depths = range(self.config.num_nextn_predict_layers or 0)
        self.optional_prefixes = tuple(f"layers.{len(self.layers) + depth}." for depth in depths)

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        config = self.config
        if not config.has_experts(layer_index):
            return super().build_feed_forward(layer_index)
        gate = DeepseekGate(config.hidden_size, config.n_routed_experts)
        return DeepseekMoE(
            gate, config.routing, config.moe_intermediate_size, config.n_shared_experts
        )

    def add_mtp_layer(self) -> None:
        """Builds the first MTP layer. Its stored copies of the embeddings and head are not read."""
        if not self.config.num_nextn_predict_layers:
            raise BatonError(NO_MTP_LAYER)
        layer, final_norm = self.build_layer(len(self.layers)), self.config.rms_norm()
        assert isinstance(layer, DecoderLayer)
        self.mtp_layer = mtp = MtpLayer.around(layer, final_norm)
        layer.enorm, layer.hnorm = mtp.embedding_norm, mtp.hidden_norm
        layer.eh_proj = mtp.projection
        layer.shared_head = nn.ModuleDict({"norm": final_norm})
        self.layers.append(layer)
