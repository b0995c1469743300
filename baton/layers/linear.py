"""Layers that the families share. Their weights start empty: the loader fills them.

A model is built whole. Then `divide` leaves each layer with one rank's share, and
`quantize` gives that share e4m3 weights.
"""

from collections.abc import Mapping, Sequence
from math import gcd

import torch
from torch import Tensor, nn

from baton.checkpoint.quantization import BLOCK, Fp8Scheme
from baton.core.errors import BatonError
from baton.core.shard import Shard
from baton.core.units import ceil_div
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.kernels import fp8_linear as fp8
from baton.kernels.activation import silu_mul
from baton.kernels.fp8_types import E4M3, Activations, Fp8Weight
from baton.kernels.gated_linear import gated_linear
from baton.kernels.linear import linear
from baton.kernels.norm import add_rms_norm
from baton.layers.weight_loader import (
    NamedLoaders,
    ScaleView,
    ShardedModule,
    ShardRange,
    WeightLoader,
)

_NARROWEST_GROUP = 32  # of inputs that share a scale: one step of the tensor cores


def empty(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class Float32(nn.Module):
    """Its own weights stay in float32, whatever the model's dtype."""


class Scales(Float32, ShardedModule):
    """Those of an e4m3 weight. Every row has its own, so rows can be divided or merged anywhere."""

    def __init__(
        self, weight: Tensor, inputs: ShardRange, has_blocks: bool, rounds_inputs: bool
    ) -> None:
        super().__init__()
        self.rounds_inputs = rounds_inputs
        # Where ranks cut a block, narrower groups still lie within one each.
        cuts = inputs.kept.start, inputs.kept.stop % inputs.whole
        self._block_width = gcd(BLOCK, *cuts) if has_blocks else None
        if self._block_width and self._block_width < _NARROWEST_GROUP:
            raise BatonError(
                f"the checkpoint has scales for blocks, so ranks take inputs {_NARROWEST_GROUP} at "
                f"a time, and one would get {inputs.size} of {inputs.whole}; choose another "
                "--tensor-parallel-size, or for experts --enable-expert-parallel"
            )
        self._width = min(self._block_width or inputs.size, inputs.size)
        *stack, outputs, _ = weight.shape
        self.values = empty(*stack, ceil_div(inputs.size, self._width), outputs)

    def targets(self, path: str, kind: str) -> NamedLoaders:
        """They are filled with their weight."""
        return iter(())

    def view(self, *rows: int | slice) -> ScaleView:
        return ScaleView(self.values.mT[rows], self._block_width)

    def of(self, weight: Tensor) -> Fp8Weight:
        return Fp8Weight(weight, self.values, self._width, self.rounds_inputs)


class Embedding(ShardedModule):
    def __init__(self, vocab_size: int, size: int) -> None:
        super().__init__()
        self.weight = empty(vocab_size, size)
        self.tokens = ShardRange.all(vocab_size)
        self._group: TensorParallelGroup | None = None

    def divide(self, group: TensorParallelGroup) -> None:
        """Logits are gathered in equal parts, so a vocabulary that has none stays whole."""
        if not self.tokens.whole % group.shard.size:
            self._group, self.tokens = (
                group,
                self.tokens.keep(group.shard.local_range(self.tokens.whole)),
            )
            self.weight = empty(self.tokens.size, self.weight.shape[1])

    def clone(self) -> "Embedding":
        twin = Embedding(0, 0)
        twin.weight = nn.Parameter(self.weight.clone(), requires_grad=False)
        twin.tokens, twin._group = self.tokens, self._group
        return twin

    def targets(self, path: str, kind: str) -> NamedLoaders:
        yield f"{path}.{kind}", WeightLoader.of(self.weight, self.tokens)

    def forward(self, token_ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        if not self._group:
            return nn.functional.embedding(token_ids, self.weight)
        rows = token_ids - self.tokens.kept.start
        ours = rows.clamp(0, self.tokens.size - 1)
        found = nn.functional.embedding(ours, self.weight)
        return self._group.all_reduce(found.masked_fill_((ours != rows)[:, None], 0))

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """[tokens, hidden] -> [tokens, vocabulary]"""
        if not self._group:
            return linear(hidden, self.weight, out=out)
        return torch.cat(self._group.all_gather(linear(hidden, self.weight)).unbind(), 1, out=out)


class Linear(ShardedModule):
    weight: nn.Parameter

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.inputs, self.outputs = ShardRange.all(inputs), ShardRange.all(outputs)
        self.scales: Scales | None = None
        self._input_limit: float | None = None
        self._allocate(outputs, bias)

    def keep_outputs(self, units: range, unit_size: int = 1) -> None:
        self.outputs = self.outputs.keep(units, unit_size)
        self._allocate(self.outputs.size, self.bias is not None)

    def keep_inputs(self, units: range, unit_size: int = 1) -> None:
        """Its result is then a part of a sum over the ranks, and only the first has the bias."""
        self.inputs = self.inputs.keep(units, unit_size)
        self._allocate(self.outputs.size, self.bias is not None)

    def quantize(self, scheme: Fp8Scheme, rounds_inputs: bool) -> None:
        self.weight = empty(*self.weight.shape, dtype=E4M3)
        self.scales = Scales(self.weight, self.inputs, scheme.has_blocks, rounds_inputs)
        self._input_limit = scheme.input_limit

    @property
    def takes_fp8(self) -> bool:
        """Whether the kernel that makes its inputs may round them."""
        return bool(self.scales and self.scales.rounds_inputs and not self._input_limit)

    def targets(self, path: str, kind: str) -> NamedLoaders:
        yield f"{path}.{kind}", self._target(kind, 0, self.outputs)

    def forward(self, x: Activations) -> Tensor:
        bias = None if self.inputs.kept.start else self.bias
        if limit := self._input_limit:
            assert isinstance(x, Tensor)
            limit = min(limit, torch.finfo(x.dtype).max)
            x = x.clamp(-limit, limit)
        if self.scales:
            return fp8.fp8_linear(x, self.scales.of(self.weight), bias)
        assert isinstance(x, Tensor)
        return linear(x, self.weight, bias)

    def _allocate(self, outputs: int, bias: bool) -> None:
        self.weight = empty(outputs, self.inputs.size)
        self.bias = empty(outputs) if bias else None

    def _target(self, kind: str, first: int, outputs: ShardRange) -> WeightLoader:
        rows = slice(first, first + outputs.size)
        view = self.get_parameter(kind)[rows]
        if kind != "weight":
            return WeightLoader.of(view, outputs)
        scales = self.scales.view(rows) if self.scales else None
        return WeightLoader.of(view, outputs, self.inputs, scales=scales)


class MergedLinear(Linear):
    """Several projections of one input as one product. A checkpoint stores them apart."""

    def __init__(self, inputs: int, parts: Mapping[str, int], bias: bool) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts = {name: ShardRange.all(size) for name, size in parts.items()}

    def keep_parts(self, units: Sequence[range], unit_size: int = 1) -> None:
        for (name, part), kept in zip(self.parts.items(), units, strict=True):
            self.parts[name] = part.keep(kept, unit_size)
        self._allocate(sum(part.size for part in self.parts.values()), self.bias is not None)

    def targets(self, path: str, kind: str) -> NamedLoaders:
        first = 0
        for name, part in self.parts.items():
            yield f"{path.rpartition('.')[0]}.{name}.{kind}", self._target(kind, first, part)
            first += part.size


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = empty(size)
        self.eps = eps
        self.feeds_fp8 = False

    def feed(self, residual: Tensor, update: Tensor | None) -> Activations:
        """`forward`, where only `Linear` layers read the result."""
        norm = fp8.add_rms_norm if self.feeds_fp8 else add_rms_norm
        return norm(residual, update, self.weight, self.eps)

    def forward(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Adds `update` to `residual` in place, and returns the norm of the sum."""
        return add_rms_norm(residual, update, self.weight, self.eps)


class LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = empty(size)
        self.bias = empty(size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class SwiGLU(nn.Module):
    def __init__(self, size: int, inner_size: int, bias: bool) -> None:
        super().__init__()
        parts = {"gate_proj": inner_size, "up_proj": inner_size}
        self.gate_up_proj = MergedLinear(size, parts, bias)
        self.down_proj = Linear(inner_size, size, bias)

    def divide(self, shard: Shard) -> None:
        inner = shard.local_range(self.down_proj.inputs.whole)
        self.gate_up_proj.keep_parts([inner, inner])
        self.down_proj.keep_inputs(inner)

    def forward(self, x: Activations) -> Tensor:
        gate_up, down = self.gate_up_proj, self.down_proj
        if gate_up.scales and down.takes_fp8:
            weight = gate_up.scales.of(gate_up.weight)
            return down.forward(fp8.gated_linear(x, weight, gate_up.bias))
        if gate_up.scales:
            return down.forward(silu_mul(gate_up.forward(x)))
        assert isinstance(x, Tensor)
        return down.forward(gated_linear(x, gate_up.weight, gate_up.bias))
