"""Batches the envelopes from nodes while they arrive faster than the router handles them."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# An envelope that takes less CPU time than this is too small to gain from batching.
MIN_WORK_S = 0.001
# An envelope that is read this soon after the previous work has ended was already waiting.
READ_S = 0.001


class Backlog(Generic[T]):
    """Passes each item to `handle` at once, or several together while the router is behind.

    gRPC does not say how many envelopes wait. So when one was waiting, this keeps reading until a
    read takes a while, but for no longer than the last batch took.
    """

    def __init__(self, handle: Callable[[list[T]], None]) -> None:
        self._handle = handle
        self._items: list[T] = []
        self._timer: asyncio.TimerHandle | None = None
        self._work_s = 0.0  # the CPU time of the last batch
        self._ended_s = 0.0

    def add(self, item: T) -> None:
        self._items.append(item)
        if self._timer:
            return
        if self._work_s >= MIN_WORK_S and time.monotonic() - self._ended_s < READ_S:
            self._wait_for_more()
        else:
            self.flush()

    def flush(self) -> None:
        """Handles all the items that have been added."""
        if self._timer:
            self._timer.cancel()
        items, self._items, self._timer = self._items, [], None
        if items:
            started_cpu_s = time.thread_time()
            self._handle(items)
            # The tasks that `handle` has woken run first, and their time counts too.
            asyncio.get_running_loop().call_soon(self._record_work, started_cpu_s)

    def _record_work(self, started_cpu_s: float) -> None:
        self._work_s, self._ended_s = time.thread_time() - started_cpu_s, time.monotonic()

    def _wait_for_more(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(READ_S, self._flush_unless_growing, len(self._items))

    def _flush_unless_growing(self, earlier_items: int) -> None:
        if len(self._items) > earlier_items and time.monotonic() - self._ended_s < self._work_s:
            self._wait_for_more()
        else:
            self.flush()
