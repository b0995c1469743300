"""The description of a device and of a model that `baton bench roofline --json` prints."""

from dataclasses import dataclass

from baton.core.settings import Device, DType


@dataclass(frozen=True)
class ModelCosts:
    """A device's peak rates, and the bytes and FLOPs that a model needs on one rank."""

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
    expert_share: float = 0.0  # of `expert_bytes`, read by one token
    fp8_flops_per_token: int = 0  # of `layer_flops_per_token`, those with e4m3 weights
    fp8_flops_per_s: float = 0.0  # sustained; 0 where they run at `flops_per_s`

    def weight_bytes(self, tokens: int) -> float:
        """Returns the weight bytes that a step reads, if tokens pick experts uniformly."""
        return self.step_weight_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)


@dataclass(frozen=True)
class Hardware:
    """A device's memory and peak rates, whichever model runs on it."""

    device: Device
    device_name: str
    dtype: DType  # of the matrix products that were timed
    memory_bytes: int
    read_bytes_per_s: float
    flops_per_s: float
