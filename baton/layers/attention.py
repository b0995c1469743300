"""The attention layer, which is the only part of a model that touches the KV cache."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from baton.core.shard import Shard
from baton.kernels.attention.backend import DIM_MULTIPLE, MAX_HEAD_DIM, AttentionBackend
from baton.kernels.attention.selector import select_backend
from baton.kernels.fp8_types import Activations
from baton.kernels.metadata import AttentionMetadata, QKNorm
from baton.layers.context import ForwardContext, LastTokens
from baton.layers.linear import Linear, MergedLinear
from baton.layers.norm import RMSNorm
from baton.layers.quantization.base import QuantMethod
from baton.layers.quantization.unquantized import UNQUANTIZED
from baton.layers.rope import RotaryEmbedding


class AttentionSpec(NamedTuple):
    """Declares one layer's heads and what it caches for each token, summed over all ranks."""

    heads: int
    kv_heads: int
    head_dim: int
    is_latent: bool = False  # a token caches one vector of `head_dim`, not a key and a value


class Attention(nn.Module, ABC):
    """Causal self-attention over the paged KV cache.

    It writes the batch's KV, calls the context's `on_kv_written` so that the layer can be sent to
    another node at once, and then attends. A subclass supplies the projections around the back end.
    """

    def __init__(self, layer_index: int, spec: AttentionSpec, rope: RotaryEmbedding) -> None:
        super().__init__()
        self.layer_index = layer_index  # in the KV cache
        self.spec = spec
        self.rope = rope

    def forward(
        self, x: Activations, context: ForwardContext, last_tokens: LastTokens | None
    ) -> Tensor:
        """Caches the KV of all tokens, and attends from all of them or only from `last_tokens`."""
        queries, batch = self.write_kv(x, context), context.attn_metadata
        if last_tokens:
            queries = queries.index_select(0, last_tokens.logits_indices)
            batch = last_tokens.attn_metadata
        cache = context.kv_cache[self.layer_index]
        return self._attend(select_backend(cache.device), queries, cache, batch)

    def write_kv(self, x: Activations, context: ForwardContext) -> Tensor:
        """Caches the KV of all tokens, and returns the tensor that holds their queries."""
        cache = context.kv_cache[self.layer_index]
        queries = self._write_kv(select_backend(cache.device), x, cache, context.attn_metadata)
        context.on_kv_written(self.layer_index)
        return queries

    @property
    def input_quant_method(self) -> QuantMethod:
        """The method that the preceding norm prepares this layer's input for."""
        return UNQUANTIZED

    @property
    @abstractmethod
    def flops_per_pair(self) -> int:
        """The FLOPs that the kernels spend on one query token and one key, over all ranks."""

    @property
    def min_flops_per_pair(self) -> int:
        """`flops_per_pair` in the cheapest form of this attention, which a roofline counts."""
        return self.flops_per_pair

    @abstractmethod
    def shard_weights(self, shard: Shard) -> None:
        """Keeps one rank's heads. The ranks' outputs then add up to the whole."""

    @abstractmethod
    def _write_kv(
        self, backend: AttentionBackend, x: Activations, cache: Tensor, batch: AttentionMetadata
    ) -> Tensor:
        """Projects the input and writes its KV. Returns [tokens, ...] for `_attend`."""

    @abstractmethod
    def _attend(
        self, backend: AttentionBackend, queries: Tensor, cache: Tensor, batch: AttentionMetadata
    ) -> Tensor:
        """Attends, and projects the result to [tokens, hidden]."""


class GroupedQueryAttention(Attention):
    """Attention in which each KV head serves a group of query heads. It covers MHA and MQA too."""

    def __init__(
        self,
        layer_index: int,
        spec: AttentionSpec,
        rope: RotaryEmbedding,
        hidden_size: int,
        *,
        input_size: int | None = None,  # if it is not `hidden_size`
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm_eps: float | None = None,  # if given, each query and key head has an RMS norm
    ) -> None:
        super().__init__(layer_index, spec, rope)
        query_size, kv_size = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        sizes = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = MergedLinear(input_size or hidden_size, sizes, qkv_bias)
        self.o_proj = Linear(query_size, hidden_size, output_bias)
        self.q_norm = RMSNorm(spec.head_dim, qk_norm_eps) if qk_norm_eps else None
        self.k_norm = RMSNorm(spec.head_dim, qk_norm_eps) if qk_norm_eps else None

    @staticmethod
    def check_sizes(spec: AttentionSpec) -> None:
        """Raises ValueError unless the back ends support these sizes."""
        if spec.heads % spec.kv_heads:
            raise ValueError(f"{spec.heads} attention heads cannot share {spec.kv_heads} KV heads")
        check_dim("head_dim", spec.head_dim, MAX_HEAD_DIM)

    @property
    def input_quant_method(self) -> QuantMethod:
        return self.qkv_proj.quant_method

    @property
    def flops_per_pair(self) -> int:
        return 4 * self.spec.heads * self.spec.head_dim

    def shard_weights(self, shard: Shard) -> None:
        spec = self.spec
        heads, kv_heads = shard.heads(spec.heads, spec.kv_heads), shard.kv_heads(spec.kv_heads)
        self.qkv_proj.shard_projections([heads, kv_heads, kv_heads], spec.head_dim)
        self.o_proj.shard_inputs(heads, spec.head_dim)

    def _write_kv(
        self, backend: AttentionBackend, x: Activations, cache: Tensor, batch: AttentionMetadata
    ) -> Tensor:
        qkv = self.qkv_proj.forward(x).view(len(x), -1, self.spec.head_dim)
        q_norm, k_norm = self.q_norm, self.k_norm
        qk_norm = QKNorm(q_norm.weight, k_norm.weight, q_norm.eps) if q_norm and k_norm else None
        backend.write_kv(qkv, self.rope.cos_sin, cache, batch, qk_norm, self.rope.interleaved)
        return qkv

    def _attend(
        self, backend: AttentionBackend, queries: Tensor, cache: Tensor, batch: AttentionMetadata
    ) -> Tensor:
        return self.o_proj.forward(backend.attend(queries, cache, batch).flatten(1))


def check_dim(name: str, size: int, max_size: int) -> None:
    """Raises ValueError unless `size` is a dimension that the back ends support."""
    if size not in range(DIM_MULTIPLE, max_size + 1, DIM_MULTIPLE):
        raise ValueError(
            f"{name} is {size}; it must be a multiple of {DIM_MULTIPLE} up to {max_size}"
        )
