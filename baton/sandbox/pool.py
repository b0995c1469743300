"""A few workers that take calls in turn, for work that keeps nothing from one call to the next."""

import asyncio
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import Empty, LifoQueue
from threading import Lock
from typing import Any, Concatenate, Generic

from baton.sandbox.process import ExitCause, ForkServer, H, P, R, SandboxError, SandboxProcess
from baton.sandbox.protocol import CallBudget

_RETIRE_BYTES = 128 << 20  # a worker that has grown by more is replaced, which frees the memory


class SandboxCall(Generic[R]):
    """Work that was given to a pool. Any thread may cancel it."""

    future: Future[R]

    def __init__(self) -> None:
        self._lock = Lock()
        self._is_cancelled = False
        self._worker: SandboxProcess[Any] | None = None

    def cancel(self) -> None:
        """Takes it out of the queue, or kills its worker."""
        self.future.cancel()
        with self._lock:
            self._is_cancelled = True
            if self._worker:
                self._worker.interrupt()

    async def result(self) -> R:
        """Cancelling the task that awaits this cancels the call."""
        try:
            return await asyncio.wrap_future(self.future)
        finally:
            self.cancel()

    def run_on(
        self, worker: SandboxProcess[H], begin: Callable[[SandboxProcess[H]], Callable[[], R]]
    ) -> R:
        with self._lock:
            if self._is_cancelled:
                raise CancelledError
            self._worker = worker
        try:
            return begin(worker)()
        finally:
            with self._lock:
                self._worker = None
            if self._is_cancelled:
                worker.kill()
                raise CancelledError


class SandboxPool(Generic[H]):
    """Forks workers as they are needed, up to `size`, and replaces those that end."""

    def __init__(self, server: ForkServer[H], size: int) -> None:
        self._server = server
        self._threads = ThreadPoolExecutor(size, "sandbox")
        self._idle: LifoQueue[SandboxProcess[H]] = LifoQueue()

    def start(self) -> None:
        """Gets a first worker ready in the background."""
        self._threads.submit(lambda: self._idle.put(self._server.fork()))

    def submit(
        self,
        budget: CallBudget,
        method: Callable[Concatenate[H, P], R],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> SandboxCall[R]:
        def begin(worker: SandboxProcess[H]) -> Callable[[], R]:
            return worker.begin(budget, method, *arguments, **keywords)

        call = SandboxCall[R]()
        call.future = self._threads.submit(self._run, call, begin)
        return call

    def _run(
        self, call: SandboxCall[R], begin: Callable[[SandboxProcess[H]], Callable[[], R]]
    ) -> R:
        while True:
            try:
                worker, is_new = self._idle.get_nowait(), False
            except Empty:
                worker, is_new = self._server.fork(), True
            try:
                return call.run_on(worker, begin)
            except SandboxError as error:
                if is_new or error.cause is not ExitCause.LOST:  # else it may have died while idle
                    raise
            finally:
                if worker.grown_bytes > _RETIRE_BYTES:
                    worker.kill()
                if worker.is_alive:
                    self._idle.put(worker)
