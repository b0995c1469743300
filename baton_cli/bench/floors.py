"""What `baton bench roofline` finds, and the floors that it is held against."""

from dataclasses import dataclass

from baton_cli.planner.specs import Costs


@dataclass(frozen=True)
class Row:
    """Work that has a floor."""

    work: str
    measured_ms: float
    floor_ms: float

    @property
    def share(self) -> float:
        return self.floor_ms / self.measured_ms


@dataclass(frozen=True)
class Figure:
    """Work that is held against something else."""

    key: str
    work: str
    value: float
    shown: str


@dataclass(frozen=True)
class Skipped:
    work: str
    reason: str


Finding = Row | Figure | Skipped


def decode_floor_ms(costs: Costs, batch: int, context: float) -> float:
    read_bytes = costs.weight_bytes(batch) + batch * context * costs.kv_bytes_per_token
    return 1e3 * read_bytes / costs.read_bytes_per_s


def prefill_floor_ms(costs: Costs, prompts: int, length: int) -> float:
    attention = costs.attention_flops_per_pair * length * (length + 1) / 2
    flops = costs.layer_flops_per_token * length + costs.head_flops + attention
    in_fp8 = costs.fp8_flops_per_token * length
    fp8_s = in_fp8 / (costs.fp8_flops_per_s or costs.flops_per_s)
    return 1e3 * prompts * ((flops - in_fp8) / costs.flops_per_s + fp8_s)
