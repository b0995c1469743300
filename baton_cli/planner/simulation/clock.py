"""Keeps virtual time for the simulators."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf


class Clock:
    """A discrete-event clock: it jumps from one scheduled call to the next."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, time_s: float, call: Callable[[], None]) -> None:
        """Schedules a call. Calls for the same time run in the order of scheduling."""
        heappush(self._queue, (time_s, next(self._order), call))

    def after(self, delay_s: float, call: Callable[[], None]) -> None:
        self.at(self.now_s + delay_s, call)

    def run(self, until_s: float = inf) -> None:
        """Runs every call that is due before `until_s`."""
        queue = self._queue
        while queue and queue[0][0] < until_s:
            self.now_s, _, call = heappop(queue)
            call()
