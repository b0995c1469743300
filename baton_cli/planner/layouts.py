"""Lists the ways to divide GPUs among prefill, decode and mixed nodes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from baton.core.node import NodeRole


class NodeGroup(NamedTuple):
    """The nodes of a layout that have one role."""

    role: NodeRole
    nodes: int
    ranks: int  # the tensor-parallel size of each


@dataclass(frozen=True)
class Layout:
    """A division of GPUs into mixed nodes, or into prefill and decode nodes (a split).

    No layout has both, since a mixed node is sent no prompts while there are prefill nodes.
    """

    prefill: NodeGroup  # the nodes that compute prompts
    decode: NodeGroup  # the nodes that generate answers: the same ones, if they are mixed
    has_sized_steps: bool = False  # whether its nodes run with --slo

    @property
    def is_mixed(self) -> bool:
        return self.decode.role is NodeRole.MIXED

    @property
    def groups(self) -> list[NodeGroup]:
        return [self.decode] if self.is_mixed else [self.prefill, self.decode]

    @property
    def gpus(self) -> int:
        return sum(group.nodes * group.ranks for group in self.groups)

    def __str__(self) -> str:
        groups = (f"{nodes} {role} (TP {ranks})" for role, nodes, ranks in self.groups)
        return " + ".join(groups) + " with --slo" * self.has_sized_steps


def mixed_layouts(gpus: int, sizes: Collection[int]) -> list[Layout]:
    """Returns one layout of mixed nodes for each tensor-parallel size."""
    groups = (NodeGroup(NodeRole.MIXED, gpus // ranks, ranks) for ranks in sizes)
    return [Layout(group, group) for group in groups]


def splits(gpus: int, prefill_ranks: int, decode_ranks: int) -> list[Layout]:
    """Returns the splits for two tensor-parallel sizes, by rising number of prefill nodes.

    A split that leaves enough GPUs unused for another node is omitted.
    """
    layouts = [
        Layout(
            NodeGroup(NodeRole.PREFILL, n, prefill_ranks),
            NodeGroup(NodeRole.DECODE, (gpus - n * prefill_ranks) // decode_ranks, decode_ranks),
        )
        for n in range(1, (gpus - decode_ranks) // prefill_ranks + 1)
    ]
    return [layout for layout in layouts if gpus - layout.gpus < prefill_ranks]
