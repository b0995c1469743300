"""Tracks the sequences whose KV a draining node keeps, until they run on another node."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.core.cache_sources import CacheHits
from baton.core.messages import Abort, Message
from router.dispatch.records import AttemptRecord
from router.dispatch.sequence import RouterSequence
from router.placement.nodes import NodeView


@dataclass(eq=False)
class Move:
    """The KV that a node has kept of one sequence, after it ended an attempt in a drain."""

    source: NodeView
    attempt: int
    num_blocks: int
    record: AttemptRecord
    reason: str  # the attempt's error, if the sequence has to be replayed after all
    tried: set[NodeView] = field(default_factory=set)  # the nodes that gave it no token

    def prompt_hits(self, hits: CacheHits) -> CacheHits:
        """Returns the hits of a prompt that has moved, without what the source had computed."""
        computed_tokens = self.record.decode_computed_prompt_tokens or 0
        return CacheHits(peer=max(hits.total - computed_tokens, 0))


class MoveTracker:
    """Has each move's source hold its KV until `release`.

    A move lasts until the sequence's next token. So if the node that reads the KV refuses, drains
    or dies first, another can read it.
    """

    def __init__(self, send: Callable[[NodeView, Message], None]) -> None:
        self.by_sequence: dict[RouterSequence, Move] = {}  # a node evicts its newest first
        self._send = send

    def add(self, sequence: RouterSequence, move: Move) -> None:
        self.release(sequence)
        self.by_sequence[sequence] = move

    def reads_from(self, sequence: RouterSequence, node: NodeView) -> bool:
        """Whether the sequence's move needs this node. One with no full block reads nothing."""
        move = self.by_sequence.get(sequence)
        return bool(move and move.source is node and move.num_blocks)

    def release(self, sequence: RouterSequence) -> None:
        """Ends the sequence's move, if it has one, and lets the source free its KV."""
        if move := self.by_sequence.pop(sequence, None):
            self._send(move.source, Abort(move.attempt, sequence.choice))
