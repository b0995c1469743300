"""Virtual time, which jumps from one thing that happens to the next."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count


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

    def run(self) -> None:
        """Until nothing is left to happen."""
        while self._agenda:
            self.now_s, _, call = heappop(self._agenda)
            call()
