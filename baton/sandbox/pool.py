"""A pool of sandbox processes, for work that keeps no state from one call to the next."""

import asyncio
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import Empty, LifoQueue
from threading import Lock
from typing import Any, Concatenate, Generic

from baton.sandbox.process import ExitCause, ForkServer, H, P, R, SandboxError, SandboxProcess
from baton.sandbox.protocol import CallBudget

_MAX_GROWTH_BYTES = 128 << 20  # a process that has grown more is replaced, to free the memory


class SandboxCall(Generic[R]):
    """A call that was submitted to a pool. Any thread may cancel it."""

    future: Future[R]

    def __init__(self) -> None:
        self._lock = Lock()
        self._is_cancelled = False
        self._process: SandboxProcess[Any] | None = None

    def cancel(self) -> None:
        """Takes the call out of the queue, or kills the process that runs it."""
        self.future.cancel()
        with self._lock:
            self._is_cancelled = True
            if self._process:
                self._process.interrupt()

    async def result(self) -> R:
        """Waits for the result. Cancelling the waiting task cancels the call."""
        try:
            return await asyncio.wrap_future(self.future)
        finally:
            self.cancel()

    def run_on(
        self, process: SandboxProcess[H], begin: Callable[[SandboxProcess[H]], Callable[[], R]]
    ) -> R:
        with self._lock:
            if self._is_cancelled:
                raise CancelledError
            self._process = process
        try:
            return begin(process)()
        finally:
            with self._lock:
                self._process = None
            if self._is_cancelled:
                process.kill()
                raise CancelledError


class SandboxPool(Generic[H]):
    """Runs calls on up to `size` sandbox processes, which it forks and replaces as needed."""

    def __init__(self, server: ForkServer[H], size: int) -> None:
        self._server = server
        self._threads = ThreadPoolExecutor(size, "sandbox")
        self._idle: LifoQueue[SandboxProcess[H]] = LifoQueue()

    def start(self) -> None:
        """Forks the first process in the background."""
        self._threads.submit(lambda: self._idle.put(self._server.fork()))

    def submit(
        self,
        budget: CallBudget,
        method: Callable[Concatenate[H, P], R],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> SandboxCall[R]:
        """Queues a call of one of the handler's methods."""

        def begin(process: SandboxProcess[H]) -> Callable[[], R]:
            return process.begin(budget, method, *arguments, **keywords)

        call = SandboxCall[R]()
        call.future = self._threads.submit(self._run, call, begin)
        return call

    def _run(
        self, call: SandboxCall[R], begin: Callable[[SandboxProcess[H]], Callable[[], R]]
    ) -> R:
        while True:
            try:
                process, is_new = self._idle.get_nowait(), False
            except Empty:
                process, is_new = self._server.fork(), True
            try:
                return call.run_on(process, begin)
            except SandboxError as error:
                if is_new or error.cause is not ExitCause.LOST:  # else it may have died while idle
                    raise
            finally:
                if process.grown_bytes > _MAX_GROWTH_BYTES:
                    process.kill()
                if process.is_alive:
                    self._idle.put(process)
