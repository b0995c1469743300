"""The weight format of a layer that is not quantized."""

from typing import cast

from torch import Tensor, nn

from baton.kernels.fp8_types import Activations
from baton.kernels.grouped_linear import grouped_linear
from baton.kernels.layer_options import ExpertOptions, GateActivation
from baton.kernels.linear import gated_linear, linear
from baton.kernels.metadata import TopK
from baton.kernels.moe import fused_moe
from baton.layers.parameter import empty_parameter
from baton.layers.quantization.base import QuantMethod
from baton.layers.weight_loader import ShardRange, WeightLoader


class UnquantizedMethod(QuantMethod):
    """Keeps weights in the model's dtype."""

    def create_weight(
        self, layer: nn.Module, name: str, leading_shape: tuple[int, ...], inputs: ShardRange
    ) -> None:
        layer.register_parameter(name, empty_parameter(*leading_shape, inputs.size))

    def weight_loader(
        self,
        layer: nn.Module,
        name: str,
        index: tuple[int | slice, ...],
        ranges: tuple[ShardRange, ...],
    ) -> WeightLoader:
        return WeightLoader.into(layer.get_parameter(name)[index], *ranges)

    def apply(self, layer: nn.Module, x: Activations, bias: Tensor | None) -> Tensor:
        assert isinstance(x, Tensor)
        return linear(x, cast(Tensor, layer.weight), bias)

    def apply_gated(
        self,
        layer: nn.Module,
        x: Activations,
        bias: Tensor | None,
        activation: GateActivation,
        consumer: QuantMethod,
    ) -> Tensor:
        assert isinstance(x, Tensor)
        return gated_linear(x, cast(Tensor, layer.weight), bias, activation)

    def apply_experts(
        self, layer: nn.Module, x: Tensor, topk: TopK, shared: Tensor | None, options: ExpertOptions
    ) -> Tensor:
        gate_up, down = cast(Tensor, layer.gate_up_proj), cast(Tensor, layer.down_proj)
        return fused_moe(x, gate_up, down, topk, shared, options)

    def apply_pairs(
        self, layer: nn.Module, name: str, x: Tensor, topk: TopK, biases: Tensor | None
    ) -> Tensor:
        return grouped_linear(x, getattr(layer, name), topk, biases)


UNQUANTIZED = UnquantizedMethod()  # it has no state, so all layers share it
