"""Both ends of the pipes between a parent and a child process.

Each carries lines of JSON, which keeps secrets out of command lines. The child's standard input is
also its lifeline: however the parent ends, the pipe closes, and the child exits.
"""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn, Self, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json

from baton.core.errors import BatonError
from baton.core.settings import LogFormat
from baton.telemetry import logs

log = logging.getLogger(__name__)
T = TypeVar("T")

_FAILURE = b"!"  # starts a line that holds an error's text, not a report
_STOP_TIMEOUT_S = 10.0


class ChildProcess:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.name = name
        self.pid = process.pid
        self._process = process

    @classmethod
    async def start(
        cls,
        module: str,
        name: str,
        spec: object,
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> Self:
        process = await asyncio.create_subprocess_exec(
            # -P, so that a router.py in the user's folder cannot shadow ours.
            *(sys.executable, "-P", "-m", module, name),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={"GRPC_VERBOSITY": "ERROR", **os.environ, **(environment or {})},
            pass_fds=descriptors,
            process_group=0,  # Ctrl-C goes to the launcher alone, which stops the rest in order
        )
        child = cls(name, process)
        child.send(logs.current_format())
        child.send(spec)
        return child

    def send(self, message: object) -> None:
        assert self._process.stdin
        self._process.stdin.write(to_json(message) + b"\n")

    async def receive(self, kind: type[T]) -> T:
        """The child's next report. If it has failed instead, raises its error."""
        assert self._process.stdout
        line = await self._process.stdout.readline()
        if line.startswith(_FAILURE):
            raise BatonError(TypeAdapter(str).validate_json(line[1:]))
        if not line:
            raise BatonError(await self.ending())
        return TypeAdapter(kind).validate_json(line)

    @property
    def has_succeeded(self) -> bool:
        return self._process.returncode == 0

    def send_signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    async def ending(self) -> str:
        """Waits for the child to exit, and says how it did."""
        status = await self._process.wait()
        if status >= 0:
            return f"{self.name} exited with status {status}"
        hint = "; the system may be out of memory" if -status == signal.SIGKILL else ""
        return f"{self.name} was killed by signal {-status}{hint}"

    async def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(ProcessLookupError, TimeoutError):
            self._process.send_signal(signal.SIGCONT)  # a stopped process cannot see its lifeline
            await asyncio.wait_for(self._process.wait(), _STOP_TIMEOUT_S)
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()


async def query_child(module: str, spec: object, kind: type[T]) -> T:
    """Runs a child that answers one question. That keeps torch, and a CUDA context, out of here."""
    child = await ChildProcess.start(module, module.rpartition(".")[2], spec)
    try:
        return await child.receive(kind)
    finally:
        await child.stop()


class ParentPipe:
    def __init__(self) -> None:
        self._reports = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints
        self.clean_up: Callable[[], None] = lambda: None

    def receive(self, kind: type[T]) -> T:
        line = sys.stdin.buffer.readline()
        if not line:
            self.exit(0)
        return TypeAdapter(kind).validate_json(line)

    def messages(self, kind: type[T]) -> Iterator[T]:
        """Ends this process when the parent is gone."""
        while True:
            yield self.receive(kind)

    def exit_with_parent(self, when_gone: Callable[[], object] | None = None) -> None:
        """For a child that expects no more messages. By default it exits with its parent."""

        def wait() -> None:
            sys.stdin.buffer.read()
            if when_gone:
                when_gone()
            else:
                self.exit(0)

        threading.Thread(target=wait, daemon=True).start()

    def send(self, value: object, prefix: bytes = b"") -> None:
        with suppress(BrokenPipeError):  # the lifeline is about to say the same
            self._reports.write(prefix + to_json(value) + b"\n")

    def exit(self, status: int) -> NoReturn:
        """At once: other threads may be deep in a step, and nothing they hold outlives us."""
        self.clean_up()
        os._exit(status)


def call_in_loop(loop: asyncio.AbstractEventLoop, work: Callable[[], object]) -> None:
    """From the thread that listens to the parent, which outlives the loop of a child that ends."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(work)


def run_child(main: Callable[[ParentPipe], None]) -> NoReturn:
    parent = ParentPipe()
    logs.configure(sys.argv[1], parent.receive(LogFormat))

    def crash(error: BaseException | None) -> NoReturn:
        if isinstance(error, BatonError):
            parent.send(str(error), _FAILURE)
        else:
            log.critical("crashed", exc_info=error)
        parent.exit(1)

    # A thread that fails takes the process with it: a half-working one is worse than none.
    threading.excepthook = lambda failure: crash(failure.exc_value)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it logs to a terminal from the background
    try:
        main(parent)
    except Exception as error:
        crash(error)
    parent.exit(0)
