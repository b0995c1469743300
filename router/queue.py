"""The jobs that wait for a node. What it does at each step takes no longer when it is long."""

from bisect import bisect_left, insort
from collections import OrderedDict

from router.job import Job
from router.placement.nodes import NodeView
from router.placement.verdicts import Ask


class JobQueue:
    """A line for each priority, and the jobs that have been set aside so that others can pass."""

    def __init__(self, max_waiting_s: float) -> None:
        self._max_waiting_s = max_waiting_s
        self._now_s = 0.0
        self._lines: dict[int, OrderedDict[Job, Ask]] = {}  # none is empty
        self._priorities: list[int] = []  # of the lines, in order
        # By the node that they wait for; under None, for any that could take them.
        self._aside: dict[NodeView | None, dict[Job, Ask]] = {}
        self._waits_for: dict[Job, NodeView | None] = {}
        self.tokens = 0
        self._deadlines_s: dict[Job, float] = {}
        self._due: dict[float, dict[Job, None]] = {}  # by deadline: one for each tick at most

    def __len__(self) -> int:
        return len(self._deadlines_s)

    def add(self, job: Job, first: bool = False) -> None:
        self._join(job, ask := job.ask(), first)
        if job.deadline_s is None:
            job.deadline_s = self._now_s + self._max_waiting_s
        self._deadlines_s[job] = job.deadline_s
        self._due.setdefault(job.deadline_s, {})[job] = None
        self.tokens += len(ask.request.token_ids)

    def discard(self, job: Job) -> None:
        if (deadline_s := self._deadlines_s.pop(job, None)) is not None:
            del self._due[deadline_s][job]
            if not self._due[deadline_s]:
                del self._due[deadline_s]
            is_aside = job in self._waits_for
            ask = self._aside[self._waits_for.pop(job)].pop(job) if is_aside else self._leave(job)
            self.tokens -= len(ask.request.token_ids)

    def head(self) -> tuple[Job, Ask] | None:
        return next(iter(self._lines[self._priorities[0]].items())) if self._lines else None

    def set_aside(self, job: Job, node: NodeView | None) -> None:
        self._aside.setdefault(node, {})[job] = self._leave(job)
        self._waits_for[job] = node

    def awaited(self) -> list[NodeView]:
        return [node for node in self._aside if node]

    def unplaceable(self) -> list[Job]:
        """Returns the jobs that no present node could take."""
        return list(self._aside.get(None, ()))

    def bring_back(self, node: NodeView | None) -> None:
        """Returns the jobs that wait for it to the heads of their lines, in their order."""
        for job, ask in reversed(self._aside.pop(node, {}).items()):
            del self._waits_for[job]
            self._join(job, ask, first=True)

    def tick(self, elapsed_s: float) -> list[Job]:
        """The jobs that have waited too long."""
        overdue = [job for at_s, jobs in self._due.items() if at_s <= self._now_s for job in jobs]
        self._now_s += elapsed_s  # only now: a job may have come just before this tick
        return overdue

    def _join(self, job: Job, ask: Ask, first: bool) -> None:
        if job.priority not in self._lines:
            self._lines[job.priority] = OrderedDict()
            insort(self._priorities, job.priority)
        line = self._lines[job.priority]
        line[job] = ask
        line.move_to_end(job, last=not first)

    def _leave(self, job: Job) -> Ask:
        line = self._lines[job.priority]
        ask = line.pop(job)
        if not line:
            del self._lines[job.priority]
            del self._priorities[bisect_left(self._priorities, job.priority)]
        return ask
