"""The ways to make nodes of some GPUs."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from baton.core.node import NodeRole


class Pool(NamedTuple):
    nodes: int = 0
    ranks: int = 1  # of each: its tensor-parallel size

    @property
    def gpus(self) -> int:
        return self.nodes * self.ranks


_NONE = Pool()


@dataclass(frozen=True)
class Layout:
    """Beside prefill nodes a mixed node is sent no prompts, so no layout has both."""

    prefill: Pool = _NONE
    decode: Pool = _NONE
    mixed: Pool = _NONE
    is_sized: bool = False  # whether its nodes run with --slo

    @property
    def all_pools(self) -> dict[NodeRole, Pool]:
        return dict(zip(NodeRole, (self.prefill, self.decode, self.mixed), strict=True))

    @property
    def pools(self) -> dict[NodeRole, Pool]:
        return {role: pool for role, pool in self.all_pools.items() if pool.nodes}

    @property
    def computing(self) -> Pool:
        """Its prompts."""
        return self.mixed if self.mixed.nodes else self.prefill

    @property
    def generating(self) -> Pool:
        return self.mixed if self.mixed.nodes else self.decode

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools.values())

    def __str__(self) -> str:
        pools = (f"{n} {role} (TP {ranks})" for role, (n, ranks) in self.pools.items())
        return " + ".join(pools) + " with --slo" * self.is_sized


def mixed_layouts(gpus: int, sizes: Collection[int]) -> list[Layout]:
    return [Layout(mixed=Pool(gpus // ranks, ranks)) for ranks in sizes]


def splits(gpus: int, prefill_ranks: int, decode_ranks: int) -> list[Layout]:
    """From the fewest prefill nodes to the most. None leaves the GPUs for another node unused."""
    layouts = [
        Layout(
            Pool(nodes, prefill_ranks),
            Pool((gpus - nodes * prefill_ranks) // decode_ranks, decode_ranks),
        )
        for nodes in range(1, (gpus - decode_ranks) // prefill_ranks + 1)
    ]
    return [layout for layout in layouts if gpus - layout.gpus < prefill_ranks]
