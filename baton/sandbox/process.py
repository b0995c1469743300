"""The owner's side of a fork server and its sandbox processes. Every call here blocks."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus
from threading import Lock
from typing import Concatenate, Generic, ParamSpec, TypeVar

from pydantic_core import to_json

from baton.core.errors import ContextLengthError, RequestError
from baton.sandbox import protocol
from baton.sandbox.protocol import FORK, FORK_SERVER_REPLY, INT64, CallBudget, Channel

H = TypeVar("H")
P = ParamSpec("P")
R = TypeVar("R")

_SERVER_TIMEOUT_S = 120.0  # for it to build its handler
_SCHEDULING_SLACK_S = 20.0  # for a host too busy to give a sandbox its processor time
# A process with threads cannot be forked safely, and their stacks would count against a budget.
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
# By default glibc returns a call's memory at once, and the next call pays a fault for each page.
_KEEP_PAGES = {"MALLOC_TRIM_THRESHOLD_": str(32 << 20), "MALLOC_MMAP_THRESHOLD_": str(8 << 20)}


class ExitCause(Enum):
    """Why a sandbox process ended during a call."""

    TIME = auto()
    MEMORY = auto()
    CRASH = auto()
    LOST = auto()  # killed or frozen from outside, which says nothing about its input


_CAUSES: dict[int | None, ExitCause] = {
    -signal.SIGPROF: ExitCause.TIME,
    -signal.SIGABRT: ExitCause.MEMORY,  # Rust and C++ abort when an allocation fails
    -signal.SIGKILL: ExitCause.LOST,
    -signal.SIGTERM: ExitCause.LOST,
    None: ExitCause.LOST,
}


class SandboxError(RequestError):
    """A sandbox process ended during a call. The message names the request field at fault."""

    def __init__(self, cause: ExitCause, budget: CallBudget, field: str) -> None:
        self.cause = cause
        self.reason = {
            ExitCause.TIME: f"ran past the limit of {budget.cpu_s:g} s of processor time",
            ExitCause.MEMORY: f"ran past the limit of {budget.memory_bytes >> 20} MiB of memory",
            ExitCause.CRASH: "crashed, as it does on what is too long or nested too deeply",
            ExitCause.LOST: "was stopped from outside",
        }[cause]
        advice = "try again" if cause is ExitCause.LOST else "make it smaller or simpler"
        super().__init__(
            f"{field or 'the body'}: the process that read it {self.reason}; {advice}",
            param=field or None,
            status=HTTPStatus(503 if cause is ExitCause.LOST else 400),
        )


class _ForkServerProcess:
    def __init__(self, handler: str, arguments: bytes) -> None:
        self._lock = Lock()
        self._control, theirs = socket.socketpair()
        self._control.settimeout(_SERVER_TIMEOUT_S)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("BATON_")}
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton.sandbox", handler, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=inherited | _ONE_THREAD | _KEEP_PAGES,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the owner. The server ends when the owner does
            )
        self._stop = weakref.finalize(self, _stop_server, process, self._control)
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(arguments)

    def exchange(self, number: int, *descriptors: int) -> tuple[int | None, str]:
        """Sends FORK or a pid, and returns the reply. Its number is None if the server is gone."""
        with self._lock:
            with suppress(OSError):
                socket.send_fds(self._control, [INT64.pack(number)], descriptors)
                if answer := self._control.recv(FORK_SERVER_REPLY.size):
                    number, field = FORK_SERVER_REPLY.unpack(answer)
                    return number, field.decode(errors="replace")
            self._stop()
            return None, ""


def _stop_server(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    process.kill()
    process.wait()


class SandboxProcess(Generic[H]):
    """A forked process that runs its handler's methods, one call at a time.

    Arguments and results travel as MessagePack, typed by the method's annotations.
    """

    def __init__(self, server: _ForkServerProcess, pid: int, connection: socket.socket) -> None:
        self.pid = pid
        self.grown_bytes = 0
        self.is_alive = True
        self._server = server
        self._channel = Channel(connection)
        self._deadline_s = 0.0

    def begin(
        self,
        budget: CallBudget,
        method: Callable[Concatenate[H, P], R],
        *arguments: P.args,
        **_: P.kwargs,
    ) -> Callable[[], R]:
        """Starts a call, and returns a function that waits for its result.

        That function raises the method's own `RequestError`, or a `SandboxError`.
        """
        timeout_s = 2 * budget.cpu_s + _SCHEDULING_SLACK_S
        self._deadline_s = time.monotonic() + timeout_s
        with suppress(OSError):  # `result` then reports the cause
            self._channel.socket.settimeout(timeout_s)
            self._channel.send(
                protocol.CallRequest(method.__name__, protocol.encode(arguments), budget)
            )

        def result() -> R:
            value: R = protocol.decode(self._wait(budget).value, protocol.signature(method)[1])
            return value

        return result

    def has_answered(self, timeout_s: float) -> bool:
        """Waits that long at most. After True, the call's result or error is there to take."""
        if time.monotonic() > self._deadline_s and not self._is_readable(0):
            self.interrupt()
        return self._is_readable(timeout_s)

    def _is_readable(self, timeout_s: float) -> bool:
        (poller := select.poll()).register(self._channel.socket, select.POLLIN)
        return bool(poller.poll(max(timeout_s, 0) * 1000))

    def interrupt(self) -> None:
        """Makes the thread that waits for a result kill the process. It does not block."""
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def kill(self) -> tuple[int | None, str]:
        """Kills the process. Returns its exit code, if known, and the field that it was on."""
        if not self.is_alive:
            return None, ""
        self.is_alive = False
        ending = self._server.exchange(self.pid)
        self._channel.close()
        return ending

    def _wait(self, budget: CallBudget) -> protocol.Result:
        try:
            reply: protocol.CallReply = self._channel.receive(protocol.CallReply)
        except (EOFError, OSError):
            code, field = self.kill()
            raise SandboxError(_CAUSES.get(code, ExitCause.CRASH), budget, field) from None
        match reply:
            case protocol.Result():
                self.grown_bytes = reply.grown_bytes
                return reply
            case protocol.RequestFailure(message, param, status, overflow):
                self.grown_bytes = reply.grown_bytes
                if overflow:
                    raise ContextLengthError(message, overflow, param=param)
                raise RequestError(message, param=param, status=HTTPStatus(status))
            case protocol.OutOfMemory():
                raise SandboxError(ExitCause.MEMORY, budget, self.kill()[1])
            case protocol.UnexpectedError(traceback):
                self.kill()
                raise RuntimeError(f"a sandbox process failed:\n{traceback}")


class ForkServer(Generic[H]):
    """Forks sandbox processes that each hold `handler(*arguments)`. It starts at first use."""

    def __init__(self, handler: Callable[P, H], *arguments: P.args, **_: P.kwargs) -> None:
        self._handler = f"{handler.__module__}:{handler.__qualname__}"
        self._arguments = arguments
        self._lock = Lock()
        self._process: _ForkServerProcess | None = None

    def fork(self) -> SandboxProcess[H]:
        with self._lock:
            for _ in range(2):  # a server that has been killed is started again
                if not self._process:
                    self._process = _ForkServerProcess(self._handler, to_json(self._arguments))
                ours, theirs = socket.socketpair()
                with theirs:
                    if pid := self._process.exchange(FORK, theirs.fileno())[0]:
                        return SandboxProcess(self._process, pid, ours)
                ours.close()
                self._process = None
        raise RequestError(
            "a sandbox process could not be started; the server's log says why",
            status=HTTPStatus.SERVICE_UNAVAILABLE,
        )
