"""The jobs that wait for a node. What it does at each step takes no longer when it is long."""

from bisect import bisect_left, insort
from collections import OrderedDict
from itertools import takewhile

from baton.core.request import Request
from router.job import Job


class JobQueue:
    """A line for each priority, and the jobs that have been set aside so that others can pass."""

    def __init__(self, max_waiting_s: float) -> None:
        self._max_waiting_s = max_waiting_s
        self._now_s = 0.0
        self._lines: dict[int, OrderedDict[Job, Request]] = {}  # none is empty
        self._priorities: list[int] = []  # of the lines, in order
        self._aside: dict[Job, Request] = {}
        # All may wait equally long, so the order of arrival is the order of deadlines.
        self._deadlines_s: OrderedDict[Job, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._deadlines_s)

    def add(self, job: Job, first: bool = False) -> None:
        self._join(job, job.resumed(), first)
        self._deadlines_s[job] = self._now_s + self._max_waiting_s

    def discard(self, job: Job) -> None:
        if self._deadlines_s.pop(job, None) is not None and not self._aside.pop(job, None):
            self._leave(job)

    def head(self) -> tuple[Job, Request] | None:
        """The next job, and its request as a node must see it."""
        return next(iter(self._lines[self._priorities[0]].items())) if self._lines else None

    def set_aside(self, job: Job) -> None:
        self._aside[job] = self._leave(job)

    def bring_back(self) -> None:
        """Returns the jobs that were set aside to the heads of their lines, in their order."""
        while self._aside:
            self._join(*self._aside.popitem(), first=True)

    def tick(self, elapsed_s: float) -> list[Job]:
        """The jobs that have waited too long."""
        deadlines_s = self._deadlines_s
        overdue = list(takewhile(lambda job: deadlines_s[job] <= self._now_s, deadlines_s))
        self._now_s += elapsed_s  # only now: a job may have come just before this tick
        return overdue

    def _join(self, job: Job, request: Request, first: bool) -> None:
        if job.priority not in self._lines:
            self._lines[job.priority] = OrderedDict()
            insort(self._priorities, job.priority)
        line = self._lines[job.priority]
        line[job] = request
        line.move_to_end(job, last=not first)

    def _leave(self, job: Job) -> Request:
        line = self._lines[job.priority]
        request = line.pop(job)
        if not line:
            del self._lines[job.priority]
            del self._priorities[bisect_left(self._priorities, job.priority)]
        return request
