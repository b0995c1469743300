"""The feed-forward block of a decoder layer: its interface, and the dense MLPs."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from baton.core.shard import Shard
from baton.kernels.activation import squared_relu
from baton.kernels.fp8_types import Activations as Activations
from baton.kernels.layer_options import GELU_TANH as GELU_TANH  # families choose one
from baton.kernels.layer_options import SILU as SILU
from baton.kernels.layer_options import GateActivation as GateActivation
from baton.kernels.lora import add_lora_and_gate
from baton.kernels.metadata import AttentionMetadata as AttentionMetadata
from baton.layers.fused_linear import FusedLinear, Section, rows_of
from baton.layers.linear import Linear, MergedLinear
from baton.layers.quantization.base import QuantMethod
from baton.layers.quantization.unquantized import UNQUANTIZED


class FeedForward(nn.Module, ABC):
    """The block that follows attention in a decoder layer."""

    @property
    def input_quant_method(self) -> QuantMethod:
        """The method that the preceding norm prepares this block's input for."""
        return UNQUANTIZED

    @abstractmethod
    def shard_weights(self, shard: Shard) -> None:
        """Keeps one rank's part. The ranks' outputs then add up to the whole."""

    @abstractmethod
    def forward(self, x: Activations, batch: AttentionMetadata) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]. `batch` tells of padding and LoRA adapters."""


class GatedMLP(FeedForward):
    """Computes down(activation(gate(x)) * up(x)), which by default is SwiGLU."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool,
        activation: GateActivation = SILU,
    ) -> None:
        super().__init__()
        sizes = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
        self.gate_up_proj = MergedLinear(hidden_size, sizes, bias)
        self.down_proj = Linear(intermediate_size, hidden_size, bias)
        self._activation = activation

    @property
    def input_quant_method(self) -> QuantMethod:
        return self.gate_up_proj.quant_method

    def shard_weights(self, shard: Shard) -> None:
        intermediate = shard.local_range(self.down_proj.inputs.full_size)
        self.gate_up_proj.shard_projections([intermediate, intermediate])
        self.down_proj.shard_inputs(intermediate)

    def forward(self, x: Activations, batch: AttentionMetadata) -> Tensor:
        gate_up, down = self.gate_up_proj, self.down_proj
        method, activation = gate_up.quant_method, self._activation
        if gate_up.lora and batch.lora:  # the update comes between the product and the gate
            y = method.apply(gate_up, x, gate_up.bias)
            gated: Activations = add_lora_and_gate(y, x, gate_up.lora, batch.lora, activation)
        else:
            gated = method.apply_gated(gate_up, x, gate_up.bias, activation, down.quant_method)
        return down.forward(gated, batch)


class FusedGatedMLP(GatedMLP):
    """A `GatedMLP` whose gate and up projections are stored as one module, the gate first."""

    gate_up_proj: FusedLinear

    def __init__(self, hidden_size: int, intermediate_size: int, stored_name: str) -> None:
        super().__init__(hidden_size, intermediate_size, bias=False)
        self._stored_name = stored_name
        sizes = {stored_name: 2 * intermediate_size}
        self.gate_up_proj = FusedLinear(hidden_size, sizes, self._sections())

    def shard_weights(self, shard: Shard) -> None:
        self.down_proj.shard_inputs(shard.local_range(self.down_proj.inputs.full_size))
        self.gate_up_proj.select(self._sections())

    def _sections(self) -> list[Section]:
        own, size = self.down_proj.inputs
        return [Section(self._stored_name, [rows_of(own, offset=start)]) for start in (0, size)]


class SquaredReluMLP(FeedForward):
    """Computes down(max(up(x), 0) ** 2)."""

    def __init__(self, hidden_size: int, intermediate_size: int, bias: bool) -> None:
        super().__init__()
        self.up_proj = Linear(hidden_size, intermediate_size, bias)
        self.down_proj = Linear(intermediate_size, hidden_size, bias)

    @property
    def input_quant_method(self) -> QuantMethod:
        return self.up_proj.quant_method

    def shard_weights(self, shard: Shard) -> None:
        intermediate = shard.local_range(self.down_proj.inputs.full_size)
        self.up_proj.shard_outputs(intermediate)
        self.down_proj.shard_inputs(intermediate)

    def forward(self, x: Activations, batch: AttentionMetadata) -> Tensor:
        return self.down_proj.forward(squared_relu(self.up_proj.forward(x, batch)), batch)
