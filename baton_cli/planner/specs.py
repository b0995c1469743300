"""What the planner exchanges with the child processes that measure and size a model."""

from dataclasses import dataclass

from baton.core.settings import (
    Device,
    DType,
)
from baton_cli.launch.specs import ProbeSpec


@dataclass(frozen=True)
class Costs:
    """The ceilings of a device, and the work that a model gives it."""

    read_bytes_per_s: float
    flops_per_s: float  # sustained
    burst_flops_per_s: float  # before the chip meets its power limit
    layers: int
    step_weight_bytes: int  # that every step reads
    kv_bytes_per_token: int
    layer_flops_per_token: int
    head_flops: int
    attention_flops_per_pair: int  # of a query token and a key token
    expert_bytes: int = 0  # of all routed experts
    expert_share: float = 0.0  # of those, that one token reads
    fp8_flops_per_token: int = 0  # of `layer_flops_per_token`, those with e4m3 weights
    fp8_flops_per_s: float = 0.0  # sustained; 0 where they run at `flops_per_s`

    def weight_bytes(self, tokens: int) -> float:
        """What a step reads, if its tokens choose their experts evenly and independently."""
        return self.step_weight_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)


@dataclass(frozen=True)
class Hardware:
    device: Device
    device_name: str
    dtype: DType  # of the matrix products that were timed
    memory_bytes: int
    read_bytes_per_s: float
    flops_per_s: float


@dataclass(frozen=True)
class ShardsSpec:
    probe: ProbeSpec  # with the dtype and the token budget decided
    hardware: Hardware
    most_ranks: int


@dataclass(frozen=True)
class RankLoad:
    """What each rank of a node holds and does."""

    ranks: int
    costs: Costs
    weights_bytes: int
    blocks: int  # 0 if the node would not start
    state_bytes: int  # of one token's hidden state
    logits_bytes: int  # and of its logits
