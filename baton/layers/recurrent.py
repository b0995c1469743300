"""The recurrent layers: the gated delta rule, KDA and Mamba-2, without their projections."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from baton.core.errors import BatonError
from baton.core.kv import StateSpec
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.kernels.scan import scan
from baton.kernels.scan_types import MAX_STATE_DIM, GatedNorm, ScanShape, ScanWeights
from baton.kernels.scan_types import ScanInputs as ScanInputs
from baton.layers.attention import check_dim
from baton.layers.context import ForwardContext, LastTokens
from baton.layers.parameter import empty_parameter
from baton.layers.weight_loader import (
    NamedLoaders,
    ShardedModule,
    ShardRange,
    ShardView,
    WeightLoader,
)

_MAX_CONV_WIDTH = 8


class RecurrentSpec(NamedTuple):
    """Declares the sizes of a recurrent layer. Its heads are those of all ranks."""

    heads: int
    key_heads: int  # of queries and keys, which Mamba-2 calls groups of C and B
    key_dim: int  # Mamba-2's state size
    value_dim: int
    conv_width: int

    def check(self) -> None:
        """Raises ValueError unless the kernels support these sizes."""
        if self.heads % self.key_heads:
            raise ValueError(
                f"{self.heads} recurrent heads cannot share {self.key_heads} heads of keys"
            )
        check_dim("the size of a recurrent layer's keys", self.key_dim, MAX_STATE_DIM)
        check_dim("the size of a recurrent layer's values", self.value_dim, MAX_STATE_DIM)
        if not 2 <= self.conv_width <= _MAX_CONV_WIDTH:
            raise ValueError(
                f"the convolution's width is {self.conv_width}; it must be 2 to {_MAX_CONV_WIDTH}"
            )


class RecurrentLayer(ShardedModule):
    """A short convolution, a scan over a state in the pool, and a gated norm.

    A subclass adds the projections around `scan`. `baton.kernels.scan_types` has the formulas.
    """

    norm_name = "norm"  # in a checkpoint
    conv_order = "qkv"  # of the channels of a checkpoint's convolution

    def __init__(
        self, layer_index: int, spec: RecurrentSpec, eps: float, conv_bias: bool = False
    ) -> None:
        super().__init__()
        self.layer_index, self.spec, self._eps = layer_index, spec, eps
        self._has_conv_bias, self._group = conv_bias, TensorParallelGroup()
        self.heads, self.key_heads = range(spec.heads), range(spec.key_heads)  # this rank's
        self._shape = self._whole_shape()
        self._create_weights()

    def state_spec(self, element_bytes: int) -> StateSpec:
        """Returns what it keeps for a sequence on all ranks, given the size of the dtype."""
        return self._whole_shape().state_spec(element_bytes)

    @property
    def scan_flops_per_token(self) -> int:
        """This rank's FLOPs to update its states and to read them."""
        shape = self._shape
        return (6 if shape.is_delta else 4) * shape.heads * shape.key_dim * shape.value_dim

    def shard_weights(self, group: TensorParallelGroup) -> None:
        """Keeps one rank's heads, and the queries and keys that they read."""
        if self.spec.heads < group.shard.size:
            raise BatonError(
                f"{self.spec.heads} recurrent heads cannot be divided among {group.shard.size} "
                "ranks; lower --tensor-parallel-size"
            )
        self._group, per_key = group, self._shape.heads_per_key
        self.heads = heads = group.shard.local_range(self.spec.heads)
        self.key_heads = range(heads.start // per_key, heads[-1] // per_key + 1)
        self._shape = self._shape._replace(
            heads=len(heads), key_heads=len(self.key_heads), first_head=heads.start % per_key
        )
        self._create_weights()

    def scan(
        self, inputs: ScanInputs, context: ForwardContext, last_tokens: LastTokens | None = None
    ) -> Tensor:
        """Advances the states over all tokens. Returns the outputs of all, or of `last_tokens`."""
        cache, group, number = context.kv_cache[self.layer_index]
        weights = ScanWeights(self.conv_weight, self.conv_bias, self.A_log, self.dt_bias, self.D)
        norm = self._norm()
        out = scan(inputs, weights, self._shape, cache, context.group_metadata[group], norm)
        context.on_kv_written(number)
        if not norm:
            out = self._norm_across_ranks(out, inputs.gate)
        return out.index_select(0, last_tokens.logits_indices) if last_tokens else out

    def weight_loaders(self, path: str) -> NamedLoaders:
        yield from self.conv_loaders(f"{path}.conv1d", self.conv_order)
        yield f"{path}.A_log", self._a_log_loader()
        yield f"{path}.dt_bias", WeightLoader.into(self.dt_bias, self._own(self._shape.decay_dim))
        if self.D is not None:
            yield f"{path}.D", WeightLoader.into(self.D, self._own())
        ranges = [] if self._shape.is_delta else [self._own(self.spec.value_dim)]
        yield f"{path}.{self.norm_name}.weight", WeightLoader.into(self.norm_weight, *ranges)

    def conv_loaders(self, path: str, parts: str) -> NamedLoaders:
        """Yields the loaders of a stored convolution, whose channels are `parts` of q, k and v."""
        spec = self.spec
        keys = ShardRange.full(spec.key_heads * spec.key_dim).narrow(self.key_heads, spec.key_dim)
        ranges = {"q": keys, "k": keys, "v": self._own(spec.value_dim)}
        stored = [("weight", self.conv_weight.T[:, None])]
        for name, tensor in stored + ([] if self.conv_bias is None else [("bias", self.conv_bias)]):
            views, channels = [], 0
            for part in parts:
                local, full_size = ranges[part]
                first = "qkv".index(part) * keys.size
                window = slice(channels + local.start, channels + local.stop)
                rest = (slice(0, size) for size in tensor.shape[1:])
                views.append(ShardView((window, *rest), tensor[first : first + len(local)]))
                channels += full_size
            yield f"{path}.{name}", WeightLoader((channels, *tensor.shape[1:]), tuple(views))

    def _whole_shape(self) -> ScanShape:
        return ScanShape(*self.spec, heads_per_key=self.spec.heads // self.spec.key_heads)

    def _own(self, head_size: int = 1) -> ShardRange:
        """Returns this rank's part of a dimension that has `head_size` elements for each head."""
        return ShardRange.full(self.spec.heads * head_size).narrow(self.heads, head_size)

    def _a_log_loader(self) -> WeightLoader:
        return WeightLoader.into(self.A_log, self._own())

    def _create_weights(self) -> None:
        shape = self._shape
        value_size = shape.heads * shape.value_dim
        channels = 2 * shape.key_heads * shape.key_dim + value_size
        self.conv_weight = empty_parameter(shape.conv_width, channels)
        self.conv_bias = empty_parameter(channels) if self._has_conv_bias else None
        self.A_log = _float32(shape.heads)
        self.dt_bias = _float32(shape.heads * shape.decay_dim)
        self.D = None if shape.is_delta else _float32(shape.heads)
        self.norm_weight = empty_parameter(shape.value_dim if shape.is_delta else value_size)

    def _norm(self) -> GatedNorm | None:
        """Returns the norm, unless it needs the outputs of other ranks."""
        return GatedNorm(self.norm_weight, self._eps, self.spec.value_dim)

    def _norm_across_ranks(self, out: Tensor, gate: Tensor) -> Tensor:
        """Computes Mamba-2's norm, where the heads of a group lie on several ranks."""
        spec, own = self.spec, slice(self.heads.start, self.heads.stop)
        gated = (out * nn.functional.silu(gate.float())).unflatten(1, (-1, spec.value_dim))
        squares = gated.new_zeros(len(out), spec.heads)
        squares[:, own] = gated.square().mean(2)
        by_group = self._group.all_reduce(squares).unflatten(1, (spec.key_heads, -1))
        scales = (by_group.mean(2, keepdim=True) + self._eps).rsqrt().expand_as(by_group).flatten(1)
        normed: Tensor = (gated * scales[:, own, None]).flatten(1) * self.norm_weight
        return normed.to(out.dtype)


class GatedDeltaRule(RecurrentLayer):
    """The delta rule with one decay for each head, as in Qwen3-Next and Qwen3.5."""


class KimiDeltaRule(RecurrentLayer):
    """Kimi delta attention (KDA): the delta rule with a decay for each element of a key."""

    norm_name = "o_norm"

    def _whole_shape(self) -> ScanShape:
        return super()._whole_shape()._replace(decay_dim=self.spec.key_dim)

    def _a_log_loader(self) -> WeightLoader:
        one = ShardRange.full(1)
        return WeightLoader.into(self.A_log.view(1, 1, -1, 1), one, one, self._own())

    def _norm(self) -> GatedNorm:
        return GatedNorm(self.norm_weight, self._eps, self.spec.value_dim, uses_sigmoid=True)


class Mamba2Scan(RecurrentLayer):
    """Mamba-2's selective scan. Its norm takes all the heads of a group together."""

    conv_order = "vkq"  # x, B and C

    def __init__(
        self,
        layer_index: int,
        spec: RecurrentSpec,
        eps: float,
        conv_bias: bool = True,
        time_step_limit: tuple[float, float] = (0.0, float("inf")),
    ) -> None:
        super().__init__(layer_index, spec, eps, conv_bias)
        low, high = map(float, time_step_limit)
        self._shape = self._shape._replace(min_step=low, max_step=min(high, self._shape.max_step))

    def _whole_shape(self) -> ScanShape:
        return super()._whole_shape()._replace(is_delta=False)

    def _norm(self) -> GatedNorm | None:
        if self.spec.key_heads % self._group.shard.size:
            return None
        size = self._shape.heads_per_key * self.spec.value_dim
        return GatedNorm(self.norm_weight, self._eps, size, gates_first=True)


def _float32(size: int) -> nn.Parameter:
    return empty_parameter(size, dtype=torch.float32)
