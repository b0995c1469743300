"""All the nodes that a router may use, and the books of what it has sent them."""

from dataclasses import dataclass, replace
from itertools import count

from baton.core.checkpoint import Checkpoint
from baton.core.desired_state import DesiredState
from baton.core.kv import Fingerprint
from baton.core.messages import KVEvents
from baton.core.node import NodeState, NodeStatus, blocks_to_reserve
from baton.core.settings import RouterSettings
from router.placement.decisions import Delay, Hold, Placement, PlacementRequest, PlacementResult
from router.placement.group import FingerprintGroup
from router.placement.nodes import NodeView


@dataclass
class PendingLoad:
    """What an attempt adds to its nodes' load, until their own reports show it."""

    nodes: Placement
    rows: int
    blocks: int
    is_answered: bool = False
    is_computed: bool = False


class NodePool:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._groups: dict[Fingerprint, FingerprintGroup] = {}
        self._group_of: dict[NodeView, FingerprintGroup] = {}
        self._turns = count(1)
        self.desired_state = DesiredState()

    def __contains__(self, node: NodeView | None) -> bool:
        return node in self._group_of

    def add(self, node: NodeView) -> None:
        """One that is here already is weighed anew."""
        if node in self:
            self._touch(node)
            return
        fingerprint = node.info.fingerprint
        if fingerprint not in self._groups:
            self._groups[fingerprint] = FingerprintGroup(node.info, self._settings)
        self._group_of[node] = self._groups[fingerprint]
        self._group_of[node].add(node)

    def remove(self, node: NodeView) -> None:
        if group := self._group_of.pop(node, None):
            group.remove(node)
            if not group.slots:
                del self._groups[node.info.fingerprint]

    def update_status(self, node: NodeView, status: NodeStatus) -> None:
        if (
            status.applied_state_number != self.desired_state.number
            and status.state is NodeState.READY
        ):
            is_stale = node.info.fingerprint.weights != self.desired_state.weights.id
            status = replace(status, state=NodeState.STALE if is_stale else NodeState.PAUSED)
        node.status = status
        self._touch(node)

    def update_cache_index(self, node: NodeView, news: KVEvents) -> None:
        if group := self._group_of.get(node):
            group.index.update(group.slots[node], news.added, news.removed)

    def place(self, ask: PlacementRequest, checkpoint: Checkpoint) -> PlacementResult:
        verdicts = [
            group.place(ask)
            for group in self._groups.values()
            if group.checkpoint.matches(checkpoint, self.desired_state.weights)
        ]
        if offers := [verdict for verdict in verdicts if not isinstance(verdict, Delay)]:
            return min(offers, key=lambda offer: offer.cost)
        return Delay.BUSY if Delay.BUSY in verdicts else Delay.NOWHERE

    def hold(self, hold: Hold) -> None:
        hold.node.held_tokens += hold.missing_tokens
        self._touch(hold.node)

    def end_holds(self, node: NodeView) -> None:
        node.held_tokens = 0
        self._touch(node)

    def add_pending_load(self, nodes: Placement, ask: PlacementRequest) -> PendingLoad:
        decode, computer, request = nodes.decode, nodes.computes_prompt, ask.request
        if ask.alone:  # as its next report will say
            decode.status = replace(decode.status, state=NodeState.ISOLATED)
        blocks = blocks_to_reserve(request, decode.info.fingerprint.layout)
        booking = PendingLoad(nodes, len(request.choices), blocks)
        decode.pending_sequences += booking.rows
        decode.pending_blocks += booking.blocks
        computer.backlog_tokens += nodes.missing_tokens
        decode.last_placed = computer.last_placed = next(self._turns)
        group = self._group_of[computer]
        if computer.info.caches_prefixes:
            group.index.expect(group.slots[computer], nodes.missing_keys)
        for node in {decode, computer}:
            group.refresh(node)
        return booking

    def clear_pending_blocks(self, booking: PendingLoad) -> None:
        """The decode node has reserved the blocks, or never will."""
        if not booking.is_answered:
            booking.is_answered, decode = True, booking.nodes.decode
            decode.pending_sequences -= booking.rows
            decode.pending_blocks -= booking.blocks
            self._touch(decode)

    def clear_pending_prompt(self, booking: PendingLoad) -> None:
        """The prompt has been computed, or never will be."""
        if not booking.is_computed:
            booking.is_computed, computer = True, booking.nodes.computes_prompt
            computer.backlog_tokens -= booking.nodes.missing_tokens
            if group := self._group_of.get(computer):
                group.index.stop_expecting(group.slots[computer], booking.nodes.missing_keys)
                group.refresh(computer)

    def _touch(self, node: NodeView) -> None:
        if group := self._group_of.get(node):
            group.refresh(node)
