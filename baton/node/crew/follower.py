"""The loop of every rank but the first. It decides nothing."""

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import NoReturn

from baton.core.errands import Errand
from baton.core.regime import Regime
from baton.engine.step import LayerHook, Swap
from baton.node.crew.line import Line, Open, RollCall, Run, Ship, Word
from baton.node.crew.plant import Plant, Report, attempt
from baton.node.events import Allow, CloseChannel, Forbid, Swapped


class FollowerLoop:
    def __init__(self, line: Line, build: Callable[[], Plant]) -> None:
        """It listens first: were rank 0 to go while they build, NCCL would not say so."""
        self._line = line
        self._hooks: deque[LayerHook | None] = deque()
        self._to_launch: SimpleQueue[Word] = SimpleQueue()
        self._swaps: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._chores: SimpleQueue[Regime | Errand] = SimpleQueue()
        Thread(target=self._listen, daemon=True).start()  # no order comes before our report
        self._plant = build()

    def run(self) -> NoReturn:
        self._line.send(Report(self._plant.condition))
        for job in (self._collect_swaps, self._do_chores):
            Thread(target=job, daemon=True).start()
        while True:
            match order := self._to_launch.get():
                case Run(step, has_hook):
                    self._plant.runner.launch(step, self._hooks.popleft() if has_hook else None)
                case Swap():
                    self._swaps.put(self._plant.runner.swap(order))
                case _:  # behind the last step, which rank 0 may have finished sooner
                    assert isinstance(order, Regime | Errand)
                    self._chores.put(order)

    def _listen(self) -> None:
        while True:
            match order := self._line.receive():
                case Allow(grant, blocks):
                    self._plant.messager.allow(grant, blocks)
                case Forbid(grant):
                    self._plant.messager.forbid(grant)
                case Open(peer, pool):
                    self._plant.messager.open(peer, pool, self._line.send)
                case CloseChannel(peer):
                    self._plant.messager.close(peer)
                case Ship(shipments):
                    self._hooks.append(self._plant.messager.ship(shipments))
                case RollCall():
                    self._line.send(order)
                case _:
                    self._to_launch.put(order)

    def _collect_swaps(self) -> None:
        while True:
            self._swaps.get()()
            self._line.send(Swapped())

    def _do_chores(self) -> None:
        while True:
            self._line.send(attempt(self._plant, self._chores.get()))
