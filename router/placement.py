"""Picks the nodes for a request."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from baton.core.node import NodeInfo, NodeRole, NodeState, NodeStatus, blocks_to_reserve
from baton.core.request import Request

# A node gets prompts until it has this many steps' worth: enough never to idle, and few enough
# that the rest wait in the router, where they hold no blocks and can still go anywhere.
BACKLOG_STEPS = 3


@dataclass(eq=False)
class NodeView:
    """A node's last report, and what this router has sent it that the report may not show."""

    info: NodeInfo
    status: NodeStatus
    unanswered: int = 0  # sequences
    unanswered_blocks: int = 0
    backlog_tokens: int = 0  # of prompts that it has to compute
    placements: int = 0

    @property
    def is_ready(self) -> bool:
        return self.status.state is NodeState.READY

    @property
    def decodes(self) -> bool:
        return self.info.role is not NodeRole.PREFILL

    @property
    def can_start_soon(self) -> bool:
        return self.backlog_tokens < BACKLOG_STEPS * self.info.limits.max_num_batched_tokens

    @property
    def load(self) -> int:
        return self.status.running + self.status.waiting + self.unanswered

    def blocks_for(self, request: Request) -> int:
        return blocks_to_reserve(request, self.info.fingerprint.layout)

    def has_room_for(self, request: Request) -> bool:
        room = self.status.room
        return room.sequences - self.unanswered >= len(
            request.choices
        ) and room.blocks - self.unanswered_blocks >= self.blocks_for(request)


class Placement(NamedTuple):
    decode: NodeView
    prefill: NodeView | None

    @property
    def computes_prompt(self) -> NodeView:
        return self.prefill or self.decode


def place(
    request: Request, decoders: Collection[NodeView], prefillers: Collection[NodeView]
) -> Placement | None:
    """The least loaded pair that could start soon. None means that the request must wait."""

    def usable(nodes: Collection[NodeView]) -> list[NodeView]:
        return [n for n in nodes if n.is_ready and n.info.limits.max_model_len >= request.max_len]

    for decode in sorted(usable(decoders), key=lambda node: (node.load, node.placements)):
        if decode.has_room_for(request):
            peers = [n for n in usable(prefillers) if n.info.fingerprint == decode.info.fingerprint]
            prefill = min(peers, key=lambda n: (n.backlog_tokens, n.placements), default=None)
            placement = Placement(decode, prefill)
            if placement.computes_prompt.can_start_soon:
                return placement
    return None
