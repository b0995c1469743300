"""The loop of every rank but the first. It decides nothing."""

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import NoReturn

from baton.core.desired_state import DesiredState
from baton.core.weight_updates import WeightUpdateRequest
from baton.engine.step import LayerHook
from baton.kv_cache.tiers.base import Swap
from baton.node.events import AllowWrites, CloseChannel, ForbidWrites, SwapDone
from baton.node.executor.channel import Barrier, Open, Run, Ship, WorkerChannel, WorkerMessage
from baton.node.executor.protocols import Worker, WorkerReply, attempt


class WorkerLoop:
    def __init__(self, line: WorkerChannel, build: Callable[[], Worker]) -> None:
        """It listens first: were rank 0 to go while they build, NCCL would not say so."""
        self._line = line
        self._hooks: deque[LayerHook | None] = deque()
        self._to_launch: SimpleQueue[WorkerMessage] = SimpleQueue()
        self._swaps: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._chores: SimpleQueue[DesiredState | WeightUpdateRequest] = SimpleQueue()
        Thread(target=self._listen, daemon=True).start()  # no order comes before our report
        self._worker = build()

    def run(self) -> NoReturn:
        self._line.send(WorkerReply(self._worker.condition))
        for job in (self._collect_swaps, self._do_chores):
            Thread(target=job, daemon=True).start()
        while True:
            match order := self._to_launch.get():
                case Run(step, has_hook):
                    self._worker.runner.launch(step, self._hooks.popleft() if has_hook else None)
                case Swap():
                    self._swaps.put(self._worker.runner.swap(order))
                case _:  # behind the last step, which rank 0 may have finished sooner
                    assert isinstance(order, DesiredState | WeightUpdateRequest)
                    self._chores.put(order)

    def _listen(self) -> None:
        while True:
            match order := self._line.receive():
                case AllowWrites(grant, blocks):
                    self._worker.messager.allow(grant, blocks)
                case ForbidWrites(grant):
                    self._worker.messager.forbid(grant)
                case Open(peer, pool):
                    self._worker.messager.open(peer, pool, self._line.send)
                case CloseChannel(peer):
                    self._worker.messager.close(peer)
                case Ship(transfers):
                    self._hooks.append(self._worker.messager.send_blocks(transfers))
                case Barrier():
                    self._line.send(order)
                case _:
                    self._to_launch.put(order)

    def _collect_swaps(self) -> None:
        while True:
            self._swaps.get()()
            self._line.send(SwapDone())

    def _do_chores(self) -> None:
        while True:
            self._line.send(attempt(self._worker, self._chores.get()))
