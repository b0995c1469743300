"""The language model of ERNIE-4.5-VL, which has one set of experts for text and one for vision."""

import re
from typing import ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.core.shard import Shard
from baton.layers.mlp import Activations, AttentionMetadata, FeedForward, GatedMLP
from baton.layers.moe import Float32Gate, MoE, RoutingConfig
from baton.layers.parameter import empty_parameter
from baton.layers.weight_loader import NamedLoaders, ShardedModule, ShardRange, WeightLoader
from baton.models.decoder import Decoder
from baton.models.ernie import ErnieConfig

_KINDS = "text_moe", "vision_moe"  # by token type
_STORED_EXPERT = re.compile(r"\.mlp\.experts\.(\d+)\.")  # files number the two sets as one
_STORED_GATE = re.compile(r"\.mlp\.gate\.weight(_1)?$")


class ErnieVLTextConfig(ErnieConfig):
    """The `text_config` of ERNIE-4.5-VL."""

    model_types = ("ernie4_5_vl_moe_text",)
    key_aliases = (("num_experts", "moe_num_experts"), ("num_experts_per_tok", "moe_k"))

    hidden_size: PositiveInt = 2560
    intermediate_size: PositiveInt = 12288
    num_hidden_layers: PositiveInt = 28
    num_attention_heads: PositiveInt = 20
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    moe_num_experts: PositiveInt = 64  # of each kind
    moe_k: PositiveInt = 6
    moe_intermediate_size: list[PositiveInt] = Field([1536, 512], min_length=2, max_length=2)
    moe_num_shared_experts: NonNegativeInt = 2
    moe_norm_min: PositiveFloat = 1e-12
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    use_bias: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _check_form(cls, stored: JsonObject) -> JsonObject:
        if stored.get("model_type") == "ernie4_5_moe_vl":
            raise ValueError(
                "model_type is ernie4_5_moe_vl, the form for Baidu's own code; Baton reads the "
                "checkpoint as transformers converts it, with model_type ernie4_5_vl_moe"
            )
        return stored

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        layers = self.num_hidden_layers
        if not self.mlp_layer_types:
            self.mlp_layer_types = ["sparse" if index else "dense" for index in range(layers)]
        elif len(self.mlp_layer_types) < layers:
            raise ValueError(f"mlp_layer_types needs an entry for each of the {layers} layers")
        return self

    def has_experts(self, layer_index: int) -> bool:
        return bool(self.mlp_layer_types and self.mlp_layer_types[layer_index] == "sparse")


class _Gate(Float32Gate):
    """A gate that files store as [hidden, experts]."""

    def weight_loaders(self, path: str) -> NamedLoaders:
        for name, loader in super().weight_loaders(path):
            yield name, loader._replace(transposed=WeightLoader.into(self.weight.T))


class _Biases(ShardedModule):
    """Each kind's load-balancing bias. Files have them in one tensor, and a trainer apart."""

    def __init__(self, kinds: int, experts: int) -> None:
        super().__init__()
        self.weight = empty_parameter(kinds, experts, dtype=torch.float32)

    def weight_loaders(self, path: str) -> NamedLoaders:
        kinds = ShardRange(range(len(self.weight)), len(_KINDS))
        yield f"{path}.e_score_correction_bias", WeightLoader.into(self.weight, kinds)

    def stacked_weight_loaders(self, path: str) -> NamedLoaders:
        for kind, bias in zip(_KINDS, self.weight.split(1), strict=False):
            name = f"{path.rpartition('.')[0]}.{kind}.gate.moe_statics.e_score_correction_bias"
            yield name, WeightLoader.into(bias)


class _ExpertsOfKind(MoE):
    """The experts for the tokens of one type."""

    def __init__(self, config: ErnieVLTextConfig, biases: _Biases, kind: int) -> None:
        routing = RoutingConfig(config.moe_k, min_weight_sum=config.moe_norm_min)
        gate = _Gate(config.hidden_size, config.moe_num_experts)
        super().__init__(gate, routing, config.moe_intermediate_size[kind])
        if kind:
            self.experts.top_k = 0  # costs are reckoned for text, whose tokens take none of these
        self._source = biases, kind  # in a tuple, so that `biases` is not its submodule

    def correction_bias(self) -> Tensor:
        biases, kind = self._source
        return biases.weight[kind]

    def add_to(self, output: Tensor | None, x: Tensor, batch: AttentionMetadata) -> Tensor:
        """Returns `output` plus these experts' output, which is 0 for tokens of the other type."""
        topk, (_, kind) = self.route(x, batch), self._source
        if batch.token_types is not None:
            topk = topk._replace(ids=topk.ids.where(batch.token_types[:, None] == kind, -1))
        return self.experts.forward(x, topk, output, batch)


class ErnieVLMoE(FeedForward):
    """Routes a token among the experts for its type. The shared experts take every token."""

    def __init__(self, config: ErnieVLTextConfig, has_vision: bool) -> None:
        super().__init__()
        self.moe_statics = biases = _Biases(1 + has_vision, config.moe_num_experts)
        self.text_moe = _ExpertsOfKind(config, biases, 0)
        self.vision_moe = _ExpertsOfKind(config, biases, 1) if has_vision else None
        size = config.moe_num_shared_experts * config.moe_intermediate_size[0]
        self.shared_experts = GatedMLP(config.hidden_size, size, False) if size else None

    def shard_weights(self, shard: Shard) -> None:
        for block in filter(None, (self.text_moe, self.vision_moe, self.shared_experts)):
            block.shard_weights(shard)

    def forward(self, x: Activations, batch: AttentionMetadata) -> Tensor:
        assert isinstance(x, Tensor)
        shared = self.shared_experts.forward(x, batch) if self.shared_experts else None
        output = self.text_moe.add_to(shared, x, batch)
        if self.vision_moe and batch.token_types is not None:
            return self.vision_moe.add_to(output, x, batch)
        return output


class ErnieVLText(Decoder[ErnieVLTextConfig]):
    """ERNIE-4.5-VL for text alone, which needs no vision experts."""

    config_type = ErnieVLTextConfig
    has_vision_experts: ClassVar[bool] = False
    weight_renames: tuple[tuple[str, str], ...] = (("vision_model.", "vision_tower."),)
    unused_prefixes: tuple[str, ...] = ("resampler_model.",)

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        if not self.has_vision_experts:
            layers = range(self.config.num_hidden_layers)
            self.unused_prefixes += tuple(f"layers.{index}.mlp.vision_moe." for index in layers)

    def build_feed_forward(self, layer_index: int) -> FeedForward:
        if self.config.has_experts(layer_index):
            return ErnieVLMoE(self.config, self.has_vision_experts)
        return super().build_feed_forward(layer_index)

    def weight_name(self, stored_name: str) -> str:
        def expert(stored: re.Match[str]) -> str:
            kind, index = divmod(int(stored[1]), self.config.moe_num_experts)
            return f".mlp.{_KINDS[kind]}.experts.{index}." if kind < len(_KINDS) else stored[0]

        name = _STORED_EXPERT.sub(expert, super().weight_name(stored_name))
        return _STORED_GATE.sub(lambda stored: f".mlp.{_KINDS[bool(stored[1])]}.gate.weight", name)
