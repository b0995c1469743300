"""A mixture of experts: a feed-forward layer of which each token takes a few parts."""

import torch
from torch import Tensor, nn

from baton.checkpoint.quantization import Fp8Scheme
from baton.core.errors import BatonError
from baton.core.shard import Shard
from baton.kernels.fp8_types import E4M3, Activations
from baton.kernels.metadata import AttentionMetadata, RoutingConfig, TopK
from baton.kernels.moe import fp8_fused_moe, fused_moe
from baton.kernels.moe_routing import select_experts
from baton.layers.linear import Float32, Linear, Scales, SwiGLU, empty
from baton.layers.weight_loader import NamedLoaders, ShardedModule, ShardRange, WeightLoader


class Float32Gate(Linear, Float32):
    def forward(self, x: Activations) -> Tensor:
        assert isinstance(x, Tensor)
        return super().forward(x.float())


class Experts(ShardedModule):
    """SwiGLU layers, stacked. A checkpoint stores each projection of each apart."""

    def __init__(self, count: int, size: int, inner_size: int) -> None:
        super().__init__()
        self.held, self.inner = ShardRange.all(count), ShardRange.all(inner_size)
        self.outer = ShardRange.all(size)
        self.gate_up_scales: Scales | None = None
        self.down_scales: Scales | None = None
        self._allocate()

    def divide(self, shard: Shard) -> None:
        if not shard.expert_parallel:
            self.inner = self.inner.keep(shard.local_range(self.inner.whole))
        elif self.held.whole >= shard.size:
            self.held = self.held.keep(shard.local_range(self.held.whole))
        else:
            raise BatonError(
                f"{self.held.whole} experts cannot be divided among {shard.size} ranks; leave out "
                "--enable-expert-parallel"
            )
        self._allocate()

    def quantize(self, scheme: Fp8Scheme, rounds_inputs: bool) -> None:
        """A limit on inputs is for linear layers. Inputs that are not rounded need none."""
        self._allocate(E4M3)
        rounds_inputs = rounds_inputs and not scheme.input_limit
        self.gate_up_scales = Scales(
            self.gate_up_proj, self.outer, scheme.has_blocks, rounds_inputs
        )
        self.down_scales = Scales(self.down_proj, self.inner, scheme.has_blocks, rounds_inputs)

    def targets(self, path: str, kind: str) -> NamedLoaders:
        names, shares = self._stored_as(kind)
        for expert in range(self.held.whole):
            for index, name in enumerate(names):
                target = WeightLoader(tuple(share.whole for share in shares))
                if expert in self.held.kept:
                    target = self._target(kind, expert - self.held.kept.start, index, *shares)
                yield f"{path}.{expert}.{name}.weight", target

    def stacked_target(self, kind: str) -> WeightLoader:
        """For a tensor that has all experts, each with its projections end to end."""
        names, (outputs, inputs) = self._stored_as(kind)
        (start, stop), whole = (outputs.kept.start, outputs.kept.stop), len(names) * outputs.whole
        kept = [
            ShardRange(range(at + start, at + stop), whole) for at in range(0, whole, outputs.whole)
        ]
        targets = [
            self._target(kind, slice(None), index, self.held, rows, inputs)
            for index, rows in enumerate(kept)
        ]
        return WeightLoader(targets[0].shape, tuple(target.parts[0] for target in targets))

    def forward(self, x: Tensor, choices: TopK, shared: Tensor | None) -> Tensor:
        if self.held.size < self.held.whole:
            ours = choices.experts - self.held.kept.start
            is_ours = (ours >= 0) & (ours < self.held.size)
            choices = choices._replace(experts=ours.where(is_ours, -1))
        if self.gate_up_scales and self.down_scales:
            weights = self.gate_up_scales.of(self.gate_up_proj), self.down_scales.of(self.down_proj)
            return fp8_fused_moe(x, *weights, choices, shared)
        return fused_moe(x, self.gate_up_proj, self.down_proj, choices, shared)

    def _allocate(self, dtype: torch.dtype | None = None) -> None:
        self.gate_up_proj = empty(self.held.size, 2 * self.inner.size, self.outer.size, dtype=dtype)
        self.down_proj = empty(self.held.size, self.outer.size, self.inner.size, dtype=dtype)

    def _target(
        self, kind: str, experts: int | slice, projection: int, *shares: ShardRange
    ) -> WeightLoader:
        rows = slice(projection * shares[-2].size, (projection + 1) * shares[-2].size)
        scales = self.gate_up_scales if kind == "gate_up_proj" else self.down_scales
        view = self.get_parameter(kind)[experts, rows]
        return WeightLoader.of(view, *shares, scales=scales.view(experts, rows) if scales else None)

    def _stored_as(self, kind: str) -> tuple[tuple[str, ...], tuple[ShardRange, ShardRange]]:
        if kind == "gate_up_proj":
            return ("gate_proj", "up_proj"), (self.inner, self.outer)
        return (kind,), (self.outer, self.inner)


class MoE(nn.Module):
    def __init__(
        self, gate: Linear, routing: RoutingConfig, inner_size: int, shared: int = 0
    ) -> None:
        """Every token also takes `shared` experts, which are stored as one wider layer."""
        super().__init__()
        count, size = gate.weight.shape
        if routing.top_k > (eligible := count // routing.groups * routing.top_groups):
            raise BatonError(
                f"config.json: a token cannot take {routing.top_k} of {eligible} experts"
            )
        self.gate = gate
        self.routing = routing
        self.experts = Experts(count, size, inner_size)
        self.shared_experts = SwiGLU(size, shared * inner_size, bias=False) if shared else None

    def divide(self, shard: Shard) -> None:
        self.experts.divide(shard)
        if self.shared_experts:
            self.shared_experts.divide(shard)

    def correction(self) -> Tensor | None:
        """[experts]: added to the scores to choose experts, but not to weigh them."""
        return None

    def forward(self, x: Tensor, batch: AttentionMetadata) -> Tensor:
        choices = select_experts(self.gate.forward(x), self.correction(), self.routing, batch)
        shared = self.shared_experts.forward(x) if self.shared_experts else None
        return self.experts.forward(x, choices, shared)
