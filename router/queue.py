"""The jobs that wait for a node. What it does at each step takes no longer when it is long."""

from collections import OrderedDict
from itertools import takewhile

from baton.core.request import Request
from router.job import Job


class JobQueue:
    """A line, and the jobs that have been set aside so that the line can pass them."""

    def __init__(self, max_waiting_s: float) -> None:
        self._max_waiting_s = max_waiting_s
        self._now_s = 0.0
        self._line: OrderedDict[Job, Request] = OrderedDict()
        self._aside: dict[Job, Request] = {}
        # All may wait equally long, so the order of arrival is the order of deadlines.
        self._deadlines_s: OrderedDict[Job, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._deadlines_s)

    def add(self, job: Job, first: bool = False) -> None:
        self._line[job] = job.resumed()
        self._line.move_to_end(job, last=not first)
        self._deadlines_s[job] = self._now_s + self._max_waiting_s

    def discard(self, job: Job) -> None:
        for jobs in (self._line, self._aside, self._deadlines_s):
            jobs.pop(job, None)

    def head(self) -> tuple[Job, Request] | None:
        """The next job, and its request as a node must see it."""
        return next(iter(self._line.items()), None)

    def set_aside(self, job: Job) -> None:
        self._aside[job] = self._line.pop(job)

    def bring_back(self) -> None:
        """Returns the jobs that were set aside to the head of the line, in their order."""
        while self._aside:
            job, self._line[job] = self._aside.popitem()
            self._line.move_to_end(job, last=False)

    def tick(self, elapsed_s: float) -> list[Job]:
        """The jobs that have waited too long."""
        deadlines_s = self._deadlines_s
        overdue = list(takewhile(lambda job: deadlines_s[job] <= self._now_s, deadlines_s))
        self._now_s += elapsed_s  # only now: a job may have come just before this tick
        return overdue
