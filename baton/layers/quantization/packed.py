"""The method for packed weights: INT4, INT8, MXFP4 and NVFP4. Activations are never quantized."""

from collections.abc import Mapping
from math import prod

import torch
from torch import Tensor, nn

from baton.checkpoint.quantization.formats import NumberType, PackedFormat
from baton.kernels.fp8_types import Activations
from baton.kernels.grouped_linear import packed_grouped_linear
from baton.kernels.layer_options import ExpertOptions, GateActivation
from baton.kernels.metadata import TopK
from baton.kernels.moe import packed_fused_moe
from baton.kernels.packed_linear import packed_gated_linear, packed_linear
from baton.kernels.packed_types import CodeType, PackedSpec, PackedWeight
from baton.layers.parameter import empty_parameter
from baton.layers.quantization.base import QuantMethod
from baton.layers.quantization.packed_loading import PackedShardView
from baton.layers.weight_loader import ShardRange, WeightLoader

_CODE_TYPES = {
    NumberType.INT4: CodeType.INT4,
    NumberType.INT8: CodeType.INT8,
    NumberType.MXFP4: CodeType.FP4,
    NumberType.NVFP4: CodeType.FP4,
}


class PackedMethod(QuantMethod):
    """Keeps one layer's weights as the kernels want them, whichever library wrote the checkpoint.

    The parameter `<name>` has a weight's codes, and `<name>_scales` and others lie beside it.
    """

    def __init__(self, formats: Mapping[str, PackedFormat]) -> None:
        """`formats` has the format of each weight of the layer."""
        self._formats = formats
        self._specs: dict[str, PackedSpec] = {}
        self._parameter_names: dict[str, dict[str, str]] = {}  # by weight, and then by its field

    def create_weight(
        self, layer: nn.Module, name: str, leading_shape: tuple[int, ...], inputs: ShardRange
    ) -> None:
        stored, (*stack, outputs) = self._formats[name], leading_shape
        self._specs[name] = spec = PackedSpec(
            _CODE_TYPES[stored.number_type],
            stored.group_size,
            outputs,
            inputs.local,
            inputs.full_size,
            stored.has_zero_points,
            stored.has_activation_order,
        )
        self._parameter_names[name] = names = {}
        for field, (shape, dtype) in spec.tensor_layouts(*stack).items():
            names[field] = name if field == "codes" else f"{name}_{field}"
            layer.register_parameter(names[field], empty_parameter(*shape, dtype=dtype))

    def count_elements(self, layer: nn.Module, name: str) -> dict[torch.dtype, int]:
        spec, codes = self._specs[name], layer.get_parameter(name)
        return {codes.dtype: prod(codes.shape[:-2]) * spec.outputs * len(spec.inputs)}

    def weight_loader(
        self,
        layer: nn.Module,
        name: str,
        index: tuple[int | slice, ...],
        ranges: tuple[ShardRange, ...],
    ) -> WeightLoader:
        *experts, rows = index
        assert isinstance(rows, slice)
        weight = self.weight(layer, name)
        expert = experts[0] if experts and isinstance(experts[0], int) else None
        window = tuple(slice(each.local.start, each.local.stop) for each in ranges)
        view = PackedShardView(
            window, weight.codes, weight, self._formats[name], expert, rows.start
        )
        return WeightLoader(tuple(each.full_size for each in ranges), (view,))

    def apply(self, layer: nn.Module, x: Activations, bias: Tensor | None) -> Tensor:
        assert isinstance(x, Tensor)
        return packed_linear(x, self.weight(layer, "weight"), bias)

    def apply_gated(
        self,
        layer: nn.Module,
        x: Activations,
        bias: Tensor | None,
        activation: GateActivation,
        consumer: QuantMethod,
    ) -> Tensor:
        assert isinstance(x, Tensor)
        return packed_gated_linear(x, self.weight(layer, "weight"), bias, activation)

    def apply_experts(
        self, layer: nn.Module, x: Tensor, topk: TopK, shared: Tensor | None, options: ExpertOptions
    ) -> Tensor:
        gate_up, down = self.weight(layer, "gate_up_proj"), self.weight(layer, "down_proj")
        return packed_fused_moe(x, gate_up, down, topk, shared, options)

    def apply_pairs(
        self, layer: nn.Module, name: str, x: Tensor, topk: TopK, biases: Tensor | None
    ) -> Tensor:
        return packed_grouped_linear(x, self.weight(layer, name), topk, biases)

    def weight(self, layer: nn.Module, name: str) -> PackedWeight:
        names = self._parameter_names[name]
        tensors = {field: getattr(layer, each) for field, each in names.items()}
        return PackedWeight.of(self._specs[name], tensors)
