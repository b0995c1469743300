"""Attention with an output gate, from Qwen3-Next."""

from torch import Tensor

from baton.kernels.activation import mul_sigmoid
from baton.kernels.attention.backend import AttentionBackend
from baton.kernels.fp8_types import Activations
from baton.kernels.metadata import AttentionMetadata
from baton.layers.attention import AttentionSpec, GroupedQueryAttention
from baton.layers.fused_linear import FusedLinear, Section, rows_of
from baton.layers.qk_norm import QKNormSpec
from baton.layers.rope import RotaryEmbedding


class GatedAttention(GroupedQueryAttention):
    """Computes o_proj(attention(x) * sigmoid(gate(x))).

    The stored `q_proj` has each head's query, and then its gate. Here all gates come first.
    """

    qkv_proj: FusedLinear

    def __init__(
        self,
        layer_index: int,
        spec: AttentionSpec,
        rope: RotaryEmbedding,
        hidden_size: int,
        *,
        bias: bool,
        qk_norm: QKNormSpec | None,
    ) -> None:
        super().__init__(layer_index, spec, rope, hidden_size, output_bias=bias, qk_norm=qk_norm)
        queries, keys, values = self._sizes
        sizes = {"q_proj": 2 * queries, "k_proj": keys, "v_proj": values}
        sections = self._sections(range(spec.heads), range(spec.kv_heads))
        self.qkv_proj = FusedLinear(hidden_size, sizes, sections, bias)

    def _sections(self, heads: range, kv_heads: range) -> list[Section]:
        dim = self.spec.head_dim
        halves = [*(2 * head + 1 for head in heads), *(2 * head for head in heads)]
        return [
            Section("q_proj", [range(half * dim, (half + 1) * dim) for half in halves]),
            Section("k_proj", [rows_of(kv_heads, dim)]),
            Section("v_proj", [rows_of(kv_heads, dim)]),
        ]

    def _shard_qkv_proj(self, heads: range, kv_heads: range) -> None:
        self.qkv_proj.select(self._sections(heads, kv_heads))

    def _write_kv(
        self, backend: AttentionBackend, x: Activations, cache: Tensor, batch: AttentionMetadata
    ) -> Tensor:
        """Returns the gates and the queries: [tokens, 2, heads, head_dim]."""
        projected, size = self.qkv_proj.forward(x, batch), self._sizes[0]
        self._write_projected(backend, projected[:, size:], cache, batch)
        return projected[:, : 2 * size].view(len(x), 2, -1, self.spec.head_dim)

    def _attend(
        self, backend: AttentionBackend, queries: Tensor, cache: Tensor, batch: AttentionMetadata
    ) -> Tensor:
        out = backend.attend(queries[:, 1], cache, batch, self._options, None)
        return self.o_proj.forward(mul_sigmoid(out.flatten(1), queries[:, 0].flatten(1)), batch)
