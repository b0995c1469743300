"""The sequences that wait for a node. What it does at each step takes no longer when it is long."""

from bisect import bisect_left, insort
from collections import OrderedDict

from router.dispatch.sequence import RouterSequence
from router.placement.decisions import PlacementRequest
from router.placement.nodes import NodeView


class SequenceQueue:
    """A line for each priority, and the sequences that have been set aside so that others can pass."""

    def __init__(self, max_waiting_s: float) -> None:
        self._max_waiting_s = max_waiting_s
        self._now_s = 0.0
        self._lines: dict[int, OrderedDict[RouterSequence, PlacementRequest]] = {}  # none is empty
        self._priorities: list[int] = []  # of the lines, in order
        # By the node that they wait for; under None, for any that could take them.
        self._aside: dict[NodeView | None, dict[RouterSequence, PlacementRequest]] = {}
        self._waits_for: dict[RouterSequence, NodeView | None] = {}
        self.tokens = 0
        self._deadlines_s: dict[RouterSequence, float] = {}
        self._due: dict[
            float, dict[RouterSequence, None]
        ] = {}  # by deadline: one for each tick at most

    def __len__(self) -> int:
        return len(self._deadlines_s)

    def add(self, sequence: RouterSequence, first: bool = False) -> None:
        self._join(sequence, ask := sequence.ask(), first)
        if sequence.deadline_s is None:
            sequence.deadline_s = self._now_s + self._max_waiting_s
        self._deadlines_s[sequence] = sequence.deadline_s
        self._due.setdefault(sequence.deadline_s, {})[sequence] = None
        self.tokens += len(ask.request.token_ids)

    def discard(self, sequence: RouterSequence) -> None:
        if (deadline_s := self._deadlines_s.pop(sequence, None)) is not None:
            del self._due[deadline_s][sequence]
            if not self._due[deadline_s]:
                del self._due[deadline_s]
            is_aside = sequence in self._waits_for
            ask = (
                self._aside[self._waits_for.pop(sequence)].pop(sequence)
                if is_aside
                else self._leave(sequence)
            )
            self.tokens -= len(ask.request.token_ids)

    def head(self) -> tuple[RouterSequence, PlacementRequest] | None:
        return next(iter(self._lines[self._priorities[0]].items())) if self._lines else None

    def set_aside(self, sequence: RouterSequence, node: NodeView | None) -> None:
        self._aside.setdefault(node, {})[sequence] = self._leave(sequence)
        self._waits_for[sequence] = node

    def awaited(self) -> list[NodeView]:
        return [node for node in self._aside if node]

    def unplaceable(self) -> list[RouterSequence]:
        """Returns the sequences that no present node could take."""
        return list(self._aside.get(None, ()))

    def bring_back(self, node: NodeView | None) -> None:
        """Returns the sequences that wait for it to the heads of their lines, in their order."""
        for sequence, ask in reversed(self._aside.pop(node, {}).items()):
            del self._waits_for[sequence]
            self._join(sequence, ask, first=True)

    def tick(self, elapsed_s: float) -> list[RouterSequence]:
        """The sequences that have waited too long."""
        overdue = [
            sequence
            for at_s, sequences in self._due.items()
            if at_s <= self._now_s
            for sequence in sequences
        ]
        self._now_s += elapsed_s  # only now: a sequence may have come just before this tick
        return overdue

    def _join(self, sequence: RouterSequence, ask: PlacementRequest, first: bool) -> None:
        if sequence.priority not in self._lines:
            self._lines[sequence.priority] = OrderedDict()
            insort(self._priorities, sequence.priority)
        line = self._lines[sequence.priority]
        line[sequence] = ask
        line.move_to_end(sequence, last=not first)

    def _leave(self, sequence: RouterSequence) -> PlacementRequest:
        line = self._lines[sequence.priority]
        ask = line.pop(sequence)
        if not line:
            del self._lines[sequence.priority]
            del self._priorities[bisect_left(self._priorities, sequence.priority)]
        return ask
