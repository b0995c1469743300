"""How long things take: a device's ceilings, a model's shape, and how near Baton comes."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import cbrt
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import TypeAdapter, ValidationError

from baton.core.errors import BatonError
from baton.engine.step import SHORT_SPAN
from baton_cli.children.specs import Costs


class Work(NamedTuple):
    """One sequence's share of a step."""

    start: int
    size: int


@dataclass(frozen=True)
class Profile:
    """The defaults are fitted to the Llama-3.1-8B shape on an H100."""

    name: str
    costs: Costs
    # Shares of the ceilings.
    matrix_share: float = 0.95
    kv_read_share: float = 0.95
    attention_share: float = 0.715
    # Beyond the work itself.
    small_operations_s: float = 1e-3
    chunks_s: float = 0.95e-3  # for a step with any span that is not short
    hop_s: float = 2e-3  # a message between two processes; a disaggregated first token takes four
    intake_s_per_token: float = 0.8e-6

    @classmethod
    def read(cls, path: Path) -> Self:
        """From what `baton bench roofline --json` printed."""
        try:
            costs = TypeAdapter(Costs).validate_json(path.read_bytes())
        except OSError as error:
            raise BatonError(f"cannot read {path}: {error.strerror}") from error
        except ValidationError as error:
            raise BatonError(f"{path} is not the output of baton bench roofline --json") from error
        for name, value in vars(costs).items():
            is_absent = value == 0 and name.startswith("expert_")
            if not (value > 0 or is_absent):
                raise BatonError(f"{path} has {name} {value}; it must be above 0")
        return cls(path.name, costs)

    def step_s(self, shares: Iterable[Work]) -> float:
        costs = self.costs
        spans = tokens = kv_tokens = pairs = 0
        for start, size in shares:
            spans += 1
            tokens += size
            if size <= SHORT_SPAN:
                kv_tokens += start + size
            else:
                pairs += size * start + size * (size + 1) // 2
        weights_s = costs.weight_bytes(tokens) / costs.read_bytes_per_s
        flops = tokens * costs.layer_flops_per_token + spans * costs.head_flops
        products_s = flops / (self.matrix_share * costs.flops_per_s)
        kv_s = kv_tokens * costs.kv_bytes_per_token / (self.kv_read_share * costs.read_bytes_per_s)
        pair_s = costs.attention_flops_per_pair / (self.attention_share * costs.flops_per_s)
        return (
            cbrt(weights_s**3 + products_s**3)  # the slower of the two, with a rounded corner
            + kv_s
            + (self.chunks_s + pairs * pair_s if pairs else 0.0)
            + self.small_operations_s
        )


LLAMA_8B_ON_H100 = Profile(
    "Llama-3.1-8B on an H100",
    Costs(
        read_bytes_per_s=3151e9,
        flops_per_s=724e12,
        burst_flops_per_s=789e12,
        step_weight_bytes=15_009_316_864,
        kv_bytes_per_token=131_072,
        layer_flops_per_token=13_958_643_712,
        head_flops=1_050_673_152,
        attention_flops_per_pair=524_288,
    ),
)
