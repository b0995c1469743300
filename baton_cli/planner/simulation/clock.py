"""Virtual time, which jumps from one thing that happens to the next."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, time_s: float, call: Callable[[], None]) -> None:
        """Calls for the same time are made in the order in which they were asked for."""
        heappush(self._agenda, (time_s, next(self._order), call))

    def after(self, delay_s: float, call: Callable[[], None]) -> None:
        self.at(self.now_s + delay_s, call)

    def run(self, until_s: float = inf) -> None:
        """All that is to happen before then."""
        agenda = self._agenda
        while agenda and agenda[0][0] < until_s:
            self.now_s, _, call = heappop(agenda)
            call()
