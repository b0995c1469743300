"""The FP8 weight format: e4m3 weights with float32 scales."""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor, nn

from baton.checkpoint.quantization.formats import FP8_BLOCK_SIZE, Fp8Format
from baton.core.errors import BatonError
from baton.core.units import ceil_div
from baton.kernels import fp8_linear as kernels
from baton.kernels.fp8_types import E4M3, Activations, Fp8Weight
from baton.kernels.grouped_linear import fp8_grouped_linear
from baton.kernels.layer_options import ExpertOptions, GateActivation, Update
from baton.kernels.metadata import TopK
from baton.kernels.moe import fp8_fused_moe
from baton.layers.parameter import empty_parameter
from baton.layers.quantization.base import QuantMethod
from baton.layers.quantization.fp8_loading import Fp8ShardView
from baton.layers.weight_loader import ShardRange, WeightLoader

_MIN_GROUP_SIZE = 32  # of inputs that share a scale: one step of the tensor cores


class Fp8Method(QuantMethod):
    """Keeps one layer's weights in e4m3, each with a parameter `<name>_scale` beside it.

    Whatever the checkpoint's granularity, every row gets its own scales. So rows can be sharded or
    merged anywhere.
    """

    def __init__(self, formats: Sequence[Fp8Format]) -> None:
        """`formats` are those of the checkpoint's modules that the layer merges."""
        self._has_blocks = any(each.has_blocks for each in formats)
        self._activation_limit = formats[0].activation_limit  # a checkpoint has only one
        self._quantizes_activations = all(each.quantizes_activations for each in formats)
        # Activations that must be clamped first cannot be quantized by the kernel that makes them.
        self._accepts_fp8 = self._quantizes_activations and not self._activation_limit
        self._group_sizes: dict[str, int] = {}  # by weight

    def create_weight(
        self, layer: nn.Module, name: str, leading_shape: tuple[int, ...], inputs: ShardRange
    ) -> None:
        group_size = min(self._block_width(inputs) or inputs.size, inputs.size)
        *stack, outputs = leading_shape
        scale_shape = *stack, ceil_div(inputs.size, group_size), outputs
        layer.register_parameter(name, empty_parameter(*leading_shape, inputs.size, dtype=E4M3))
        layer.register_parameter(
            f"{name}_scale", empty_parameter(*scale_shape, dtype=torch.float32)
        )
        self._group_sizes[name] = group_size

    def weight_loader(
        self,
        layer: nn.Module,
        name: str,
        index: tuple[int | slice, ...],
        ranges: tuple[ShardRange, ...],
    ) -> WeightLoader:
        shape, (part,), _ = WeightLoader.into(layer.get_parameter(name)[index], *ranges)
        scales = layer.get_parameter(f"{name}_scale").mT[index]
        view = Fp8ShardView(part.window, part.view, scales, self._block_width(ranges[-1]))
        return WeightLoader(shape, (view,))

    def apply(self, layer: nn.Module, x: Activations, bias: Tensor | None) -> Tensor:
        if self._activation_limit:
            assert isinstance(x, Tensor)
            limit = min(self._activation_limit, torch.finfo(x.dtype).max)
            x = x.clamp(-limit, limit)
        return kernels.fp8_linear(
            x, self._weight(layer, "weight", self._quantizes_activations), bias
        )

    def apply_gated(
        self,
        layer: nn.Module,
        x: Activations,
        bias: Tensor | None,
        activation: GateActivation,
        consumer: QuantMethod,
    ) -> Activations:
        if isinstance(consumer, Fp8Method) and consumer._accepts_fp8:
            weight = self._weight(layer, "weight", self._quantizes_activations)
            return kernels.gated_linear(x, weight, bias, activation)
        return super().apply_gated(layer, x, bias, activation, consumer)

    def apply_experts(
        self, layer: nn.Module, x: Tensor, topk: TopK, shared: Tensor | None, options: ExpertOptions
    ) -> Tensor:
        # Experts do not clamp. With a limit they leave activations unquantized, which needs none.
        gate_up = self._weight(layer, "gate_up_proj", self._accepts_fp8)
        down = self._weight(layer, "down_proj", self._accepts_fp8)
        return fp8_fused_moe(x, gate_up, down, topk, shared, options)

    def apply_pairs(
        self, layer: nn.Module, name: str, x: Tensor, topk: TopK, biases: Tensor | None
    ) -> Tensor:
        return fp8_grouped_linear(x, self._weight(layer, name, self._accepts_fp8), topk, biases)

    def add_rms_norm(
        self, residual: Tensor, update: Update | None, weight: Tensor, eps: float, offset: float
    ) -> Activations:
        if self._accepts_fp8:
            return kernels.add_rms_norm(residual, update, weight, eps, offset)
        return super().add_rms_norm(residual, update, weight, eps, offset)

    def _weight(self, layer: nn.Module, name: str, quantize_activations: bool) -> Fp8Weight:
        data, scales = getattr(layer, name), getattr(layer, f"{name}_scale")
        return Fp8Weight(data, scales, self._group_sizes[name], quantize_activations)

    def _block_width(self, inputs: ShardRange) -> int | None:
        """Returns how many inputs share a scale on this rank, or None for one scale per row."""
        if not self._has_blocks:
            return None
        # Where sharding cuts through a block, narrower groups still lie within one block each.
        width = gcd(FP8_BLOCK_SIZE, inputs.local.start, inputs.local.stop % inputs.full_size)
        if width < _MIN_GROUP_SIZE:
            raise BatonError(
                f"the checkpoint has scales for blocks, so ranks take inputs {_MIN_GROUP_SIZE} at "
                f"a time, and one would get {inputs.size} of {inputs.full_size}; choose another "
                "--tensor-parallel-size, or for experts --enable-expert-parallel"
            )
        return width
