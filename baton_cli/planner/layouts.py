"""Lists the ways to divide GPUs among prefill, decode and mixed nodes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from baton.core.node import NodeRole


class PoolSize(NamedTuple):
    """The number of nodes that have one role, and the tensor-parallel size of each."""

    nodes: int = 0
    ranks: int = 1

    @property
    def gpus(self) -> int:
        return self.nodes * self.ranks


_NO_NODES = PoolSize()


@dataclass(frozen=True)
class Layout:
    """A division of GPUs into mixed nodes, or into prefill and decode nodes (a split).

    No layout has both, since a mixed node is sent no prompts while there are prefill nodes.
    """

    prefill: PoolSize = _NO_NODES
    decode: PoolSize = _NO_NODES
    mixed: PoolSize = _NO_NODES
    has_sized_steps: bool = False  # whether its nodes run with --slo

    @property
    def all_pools(self) -> dict[NodeRole, PoolSize]:
        return dict(zip(NodeRole, (self.prefill, self.decode, self.mixed), strict=True))

    @property
    def pools(self) -> dict[NodeRole, PoolSize]:
        """The pools that have nodes."""
        return {role: pool for role, pool in self.all_pools.items() if pool.nodes}

    @property
    def prefill_pool(self) -> PoolSize:
        """The nodes that compute prompts."""
        return self.mixed if self.mixed.nodes else self.prefill

    @property
    def decode_pool(self) -> PoolSize:
        """The nodes that generate answers."""
        return self.mixed if self.mixed.nodes else self.decode

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools.values())

    def __str__(self) -> str:
        pools = (f"{n} {role} (TP {ranks})" for role, (n, ranks) in self.pools.items())
        return " + ".join(pools) + " with --slo" * self.has_sized_steps


def mixed_layouts(gpus: int, sizes: Collection[int]) -> list[Layout]:
    """Returns one layout of mixed nodes for each tensor-parallel size."""
    return [Layout(mixed=PoolSize(gpus // ranks, ranks)) for ranks in sizes]


def splits(gpus: int, prefill_ranks: int, decode_ranks: int) -> list[Layout]:
    """Returns the splits for two tensor-parallel sizes, by rising number of prefill nodes.

    A split that leaves enough GPUs unused for another node is omitted.
    """
    layouts = [
        Layout(
            PoolSize(nodes, prefill_ranks),
            PoolSize((gpus - nodes * prefill_ranks) // decode_ranks, decode_ranks),
        )
        for nodes in range(1, (gpus - decode_ranks) // prefill_ranks + 1)
    ]
    return [layout for layout in layouts if gpus - layout.gpus < prefill_ranks]
