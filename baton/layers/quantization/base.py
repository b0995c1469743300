"""The interface of a weight format."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from baton.kernels.activation import act_and_mul
from baton.kernels.fp8_types import Activations
from baton.kernels.layer_options import ExpertOptions, GateActivation, Update
from baton.kernels.metadata import TopK
from baton.kernels.norm import add_rms_norm
from baton.layers.weight_loader import ShardRange, WeightLoader


class QuantMethod(ABC):
    """Stores, loads and multiplies the weights of a `Linear` or an `Experts` layer in one format.

    The parameters belong to the layer. A `Linear` has the weight "weight", and `Experts` has
    "gate_up_proj" and "down_proj". Updates overwrite parameters in place, so a method must not
    keep anything that it has derived from their values.
    """

    @abstractmethod
    def create_weight(
        self, layer: nn.Module, name: str, leading_shape: tuple[int, ...], inputs: ShardRange
    ) -> None:
        """Declares the layer's parameters for the weight [*leading_shape, inputs.size]."""

    @abstractmethod
    def weight_loader(
        self,
        layer: nn.Module,
        name: str,
        index: tuple[int | slice, ...],
        ranges: tuple[ShardRange, ...],
    ) -> WeightLoader:
        """Returns the loader that fills `weight[index]` with `ranges` of a stored tensor."""

    @abstractmethod
    def apply(self, layer: nn.Module, x: Activations, bias: Tensor | None) -> Tensor:
        """Returns x @ weight.T + bias."""

    @abstractmethod
    def apply_experts(
        self, layer: nn.Module, x: Tensor, topk: TopK, shared: Tensor | None, options: ExpertOptions
    ) -> Tensor:
        """Returns the weighted sum of the selected experts' outputs, plus `shared`."""

    def count_elements(self, layer: nn.Module, name: str) -> dict[torch.dtype, int]:
        """Returns the number of a weight's elements, by the dtype that they are stored in."""
        weight = layer.get_parameter(name)
        return {weight.dtype: weight.numel()}

    @abstractmethod
    def apply_pairs(
        self, layer: nn.Module, name: str, x: Tensor, topk: TopK, biases: Tensor | None
    ) -> Tensor:
        """Returns the `grouped_linear` of one weight of `Experts`, for a LoRA update to follow."""

    # A format may override these two, to fuse kernels.

    def apply_gated(
        self,
        layer: nn.Module,
        x: Activations,
        bias: Tensor | None,
        activation: GateActivation,
        consumer: "QuantMethod",
    ) -> Activations:
        """Applies merged gate and up projections, and returns the gated result for `consumer`."""
        return act_and_mul(self.apply(layer, x, bias), activation)

    def add_rms_norm(
        self, residual: Tensor, update: Update | None, weight: Tensor, eps: float, offset: float
    ) -> Activations:
        """Computes the RMS norm before the layer, and returns it in a form that `apply` takes."""
        return add_rms_norm(residual, update, weight, eps, offset)
