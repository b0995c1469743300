"""The recurrent layers with their projections, as each family's checkpoints store them.

One product computes all the projections of a layer's input, and the scan reads views of it.
"""

from abc import abstractmethod
from collections.abc import Mapping

from torch import Tensor

from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.kernels.fp8_types import Activations
from baton.kernels.metadata import AttentionMetadata
from baton.layers.context import ForwardContext, LastTokens
from baton.layers.fused_linear import FusedLinear, Section, rows_of
from baton.layers.linear import Linear
from baton.layers.quantization.base import QuantMethod
from baton.layers.recurrent import (
    GatedDeltaRule,
    KimiDeltaRule,
    Mamba2Scan,
    RecurrentLayer,
    RecurrentSpec,
    ScanInputs,
)
from baton.layers.weight_loader import NamedLoaders


class RecurrentBlock(RecurrentLayer):
    """A recurrent layer from hidden states to hidden states, which stands in for attention."""

    stored_name: str  # of this module, in a checkpoint's layer
    output_name = "out_proj"

    def _add_projections(self, hidden_size: int, bias: bool = False) -> None:
        self.in_proj = FusedLinear(hidden_size, self._stored_sizes(), self._sections(), bias)
        value_size = self.spec.heads * self.spec.value_dim
        self.add_module(self.output_name, Linear(value_size, hidden_size, bias))
        self._sizes = self._input_sizes()

    @property
    def input_quant_method(self) -> QuantMethod:
        return self.in_proj.quant_method

    def shard_weights(self, group: TensorParallelGroup) -> None:
        """Keeps one rank's heads. The ranks' outputs then add up to the whole."""
        super().shard_weights(group)
        self.in_proj.select(self._sections())
        self._output.shard_inputs(self.heads, self.spec.value_dim)
        self._sizes = self._input_sizes()

    def forward(
        self, x: Activations, context: ForwardContext, last_tokens: LastTokens | None
    ) -> Tensor:
        """Advances the states over all tokens. Returns the outputs of all, or of `last_tokens`."""
        batch = context.attn_metadata
        parts = self.in_proj.forward(x, batch).split_with_sizes(self._sizes, 1)
        out = self.scan(self._scan_inputs(parts, batch), context, last_tokens)
        return self._output.forward(out, (last_tokens or context).attn_metadata)

    @property
    def _output(self) -> Linear:
        linear = self._modules[self.output_name]
        assert isinstance(linear, Linear)
        return linear

    @property
    def _local_sizes(self) -> tuple[int, int, int]:
        """This rank's heads, and its elements of a token's keys and of its values."""
        heads, spec = len(self.heads), self.spec
        return heads, len(self.key_heads) * spec.key_dim, heads * spec.value_dim

    @abstractmethod
    def _stored_sizes(self) -> Mapping[str, int]:
        """Returns the outputs of each stored module that reads the layer's input."""

    @abstractmethod
    def _sections(self) -> list[Section]:
        """Returns this rank's rows of those modules."""

    @abstractmethod
    def _input_sizes(self) -> list[int]:
        """Returns the sizes of the parts that `_scan_inputs` takes."""

    @abstractmethod
    def _scan_inputs(self, parts: tuple[Tensor, ...], batch: AttentionMetadata) -> ScanInputs: ...


class GatedDeltaNet(RecurrentBlock, GatedDeltaRule):
    """Qwen3.5's layer. It projects to q, k, v, the gate z, beta's b and the decay's a."""

    stored_name = "linear_attn"

    def __init__(self, layer_index: int, spec: RecurrentSpec, hidden_size: int, eps: float) -> None:
        super().__init__(layer_index, spec, eps)
        self._add_projections(hidden_size)

    def _stored_sizes(self) -> Mapping[str, int]:
        heads, key_heads, key_dim, value_dim, _ = self.spec
        return {
            "in_proj_qkv": 2 * key_heads * key_dim + heads * value_dim,
            "in_proj_z": heads * value_dim,
            "in_proj_b": heads,
            "in_proj_a": heads,
        }

    def _sections(self) -> list[Section]:
        _, key_heads, key_dim, value_dim, _ = self.spec
        qk = [rows_of(self.key_heads, key_dim, part * key_heads * key_dim) for part in (0, 1)]
        return [
            Section("in_proj_qkv", [*qk, rows_of(self.heads, value_dim, 2 * key_heads * key_dim)]),
            Section("in_proj_z", [rows_of(self.heads, value_dim)]),
            Section("in_proj_b", [self.heads]),
            Section("in_proj_a", [self.heads]),
        ]

    def _input_sizes(self) -> list[int]:
        heads, keys, values = self._local_sizes
        return [keys, keys, values, values, heads, heads]

    def _scan_inputs(self, parts: tuple[Tensor, ...], batch: AttentionMetadata) -> ScanInputs:
        queries, keys, values, gate, beta, decay = parts
        return ScanInputs(queries, keys, values, decay, beta, gate)


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's layer, which stores q, k, v and z together for each key head, as b and a."""

    def _stored_sizes(self) -> Mapping[str, int]:
        qkv, z, b, a = super()._stored_sizes().values()
        return {"in_proj_qkvz": qkv + z, "in_proj_ba": b + a}

    def _sections(self) -> list[Section]:
        heads, key_heads, key_dim, value_dim, _ = self.spec
        per_key = heads // key_heads
        width = 2 * key_dim + 2 * per_key * value_dim  # of one key head's rows

        def by_key_head(offset: int) -> list[range]:
            return [rows_of(range(1), key_dim, head * width + offset) for head in self.key_heads]

        def by_head(offset: int, size: int, stride: int) -> list[range]:
            places = (divmod(head, per_key) for head in self.heads)
            return [rows_of(range(at, at + 1), size, key * stride + offset) for key, at in places]

        values = by_head(2 * key_dim, value_dim, width)
        gates = by_head(2 * key_dim + per_key * value_dim, value_dim, width)
        return [
            Section("in_proj_qkvz", by_key_head(0) + by_key_head(key_dim) + values + gates),
            Section("in_proj_ba", by_head(0, 1, 2 * per_key) + by_head(per_key, 1, 2 * per_key)),
        ]


class KimiDeltaAttention(RecurrentBlock, KimiDeltaRule):
    """Kimi-Linear's layer. The decay (f) and the gate (g) have projections of low rank."""

    stored_name = "self_attn"
    output_name = "o_proj"

    def __init__(self, layer_index: int, spec: RecurrentSpec, hidden_size: int, eps: float) -> None:
        super().__init__(layer_index, spec, eps)
        self._add_projections(hidden_size)
        self.f_b_proj = Linear(spec.key_dim, spec.heads * spec.key_dim, bias=False)
        self.g_b_proj = Linear(spec.key_dim, spec.heads * spec.key_dim, bias=False)

    def shard_weights(self, group: TensorParallelGroup) -> None:
        super().shard_weights(group)
        self.f_b_proj.shard_outputs(self.heads, self.spec.key_dim)
        self.g_b_proj.shard_outputs(self.heads, self.spec.key_dim)

    def weight_loaders(self, path: str) -> NamedLoaders:
        """A file has a convolution for each of q, k and v."""
        loaders = dict(super().weight_loaders(path))
        del loaders[f"{path}.conv1d.weight"]
        yield from loaders.items()
        for part in "qkv":
            yield from self.conv_loaders(f"{path}.{part}_conv1d", part)

    def stacked_weight_loaders(self, path: str) -> NamedLoaders:
        return super().weight_loaders(path)

    def _stored_sizes(self) -> Mapping[str, int]:
        heads, dim = self.spec.heads, self.spec.key_dim
        qkv = {f"{part}_proj": heads * dim for part in "qkv"}
        return qkv | {"f_a_proj": dim, "g_a_proj": dim, "b_proj": heads}

    def _sections(self) -> list[Section]:
        dim = self.spec.key_dim
        rows = 3 * [rows_of(self.heads, dim)] + 2 * [range(dim)] + [self.heads]
        return [Section(name, [own]) for name, own in zip(self._stored_sizes(), rows, strict=True)]

    def _input_sizes(self) -> list[int]:
        return [section.size for section in self._sections()]

    def _scan_inputs(self, parts: tuple[Tensor, ...], batch: AttentionMetadata) -> ScanInputs:
        queries, keys, values, decay, gate, beta = parts
        decay = self.f_b_proj.forward(decay.contiguous(), batch)
        gate = self.g_b_proj.forward(gate.contiguous(), batch)
        return ScanInputs(queries, keys, values, decay, beta, gate)


class Mamba2(RecurrentBlock, Mamba2Scan):
    """Mamba-2's layer. One stored module projects to the gate z, to x, B and C, and to dt."""

    stored_name = "mamba"

    def __init__(
        self,
        layer_index: int,
        spec: RecurrentSpec,
        hidden_size: int,
        eps: float,
        *,
        bias: bool,
        conv_bias: bool,
        time_step_limit: tuple[float, float],
    ) -> None:
        super().__init__(layer_index, spec, eps, conv_bias, time_step_limit)
        self._add_projections(hidden_size, bias)

    def _stored_sizes(self) -> Mapping[str, int]:
        heads, groups, state_dim, head_dim, _ = self.spec
        return {"in_proj": 2 * heads * head_dim + 2 * groups * state_dim + heads}

    def _sections(self) -> list[Section]:
        heads, groups, state_dim, head_dim, _ = self.spec
        inner, states = heads * head_dim, groups * state_dim
        z_and_x = [rows_of(self.heads, head_dim, offset) for offset in (0, inner)]
        b_and_c = [rows_of(self.key_heads, state_dim, 2 * inner + at) for at in (0, states)]
        dt = rows_of(self.heads, offset=2 * inner + 2 * states)
        return [Section("in_proj", [*z_and_x, *b_and_c, dt])]

    def _input_sizes(self) -> list[int]:
        heads, keys, values = self._local_sizes
        return [values, values, keys, keys, heads]

    def _scan_inputs(self, parts: tuple[Tensor, ...], batch: AttentionMetadata) -> ScanInputs:
        gate, values, keys, queries, decay = parts
        return ScanInputs(queries, keys, values, decay, None, gate)
