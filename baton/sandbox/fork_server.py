"""The fork server's process, and the workers that it forks.

The server builds a handler once, which may take seconds, and never sees a client's input. A worker
inherits the handler, so replacing one takes milliseconds.
"""

import gc
import mmap
import os
import resource
import signal
import socket
import sys
import traceback
from contextlib import suppress
from contextvars import ContextVar
from pkgutil import resolve_name
from typing import NoReturn

import psutil
from pydantic import TypeAdapter

from baton.core.errors import RequestError
from baton.sandbox import protocol
from baton.sandbox.protocol import ANSWER, FIELD, FORK, NUMBER, CallBudget, Channel, Order, Report

MAX_RESULT_BYTES = 80 << 20
_MAX_ERROR_CHARACTERS = 4000
_YOUNG_OBJECTS = 20_000  # a body's objects die with its call, and need no collection before
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024

# Memory that a worker shares with its server, which reads it after the worker has died.
_blamed: ContextVar[mmap.mmap | None] = ContextVar("blamed", default=None)


def set_current_field(field: str) -> None:
    """Names the field at fault if the call overruns from here on. Outside a worker, a no-op."""
    if page := _blamed.get():
        FIELD.pack_into(page, 0, field.encode())


def serve_forks() -> None:
    """The arguments are the handler's class and a socket. Standard input has its arguments."""
    kind, control = resolve_name(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
    types, _ = protocol.signature(kind.__init__)
    handler = kind(*TypeAdapter(types).validate_json(sys.stdin.buffer.read()))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.freeze()  # a collection in a worker would copy every page that it shares
    gc.set_threshold(_YOUNG_OBJECTS)
    workers: dict[int, mmap.mmap] = {}
    with suppress(ConnectionError):
        while (message := socket.recv_fds(control, NUMBER.size, 1))[0]:
            [pid] = NUMBER.unpack(message[0])
            if pid == FORK:
                page = mmap.mmap(-1, FIELD.size)
                with socket.socket(fileno=message[1][0]) as connection:
                    if not (pid := os.fork()):
                        control.close()
                        _blamed.set(page)
                        _work(handler, Channel(connection))
                workers[pid] = page
                control.sendall(ANSWER.pack(pid, b""))
            else:
                control.sendall(ANSWER.pack(_kill(pid), *FIELD.unpack(workers.pop(pid))))
    for pid in workers:  # the owner is gone
        _kill(pid)
    os._exit(0)


def _kill(pid: int) -> int:
    """A worker is reaped only here, so its id cannot have passed to another process."""
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(handler: object, channel: Channel) -> NoReturn:
    try:
        # What a native library prints as it dies may quote the client's text.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        mapped_bytes, resident_bytes = psutil.Process().memory_info().vms, _peak_bytes()
        while True:
            order = channel.receive(Order)
            set_current_field("")
            _limit(order.budget, mapped_bytes)
            report = _run(handler, order, resident_bytes)
            signal.setitimer(signal.ITIMER_PROF, 0)
            channel.send(report)
    except MemoryError:
        os.abort()  # as native code does
    finally:
        os._exit(0)


def _limit(budget: CallBudget, mapped_bytes: int) -> None:
    """The kernel enforces both, so they hold inside native code too."""
    signal.setitimer(signal.ITIMER_PROF, budget.cpu_s)  # its signal ends the process
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(ValueError):  # the hard limit is lower still, or the system has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + budget.memory_bytes, hard))


def _run(handler: object, order: Order, resident_bytes: int) -> Report:
    method = getattr(type(handler), order.method)
    try:
        arguments = protocol.decode(order.arguments, protocol.signature(method)[0])
        value = protocol.encode(method(handler, *arguments))
        if len(value) > MAX_RESULT_BYTES:
            raise RequestError(
                f"the request comes to {len(value):,} bytes once it is prepared; "
                f"the limit is {MAX_RESULT_BYTES >> 20} MiB"
            )
        return protocol.Result(value, _peak_bytes() - resident_bytes)
    except BaseException as error:  # a panic in a Rust library is no `Exception`
        if _is_out_of_memory(error):
            return protocol.OutOfMemory()
        if isinstance(error, RequestError):
            message, param = _printable(str(error)), error.param and _printable(error.param)
            return protocol.Refusal(message, param, error.status, _peak_bytes() - resident_bytes)
        if not isinstance(error, Exception):
            os._exit(1)
        return protocol.Bug(_printable(traceback.format_exc(limit=-10, chain=False)))


def _is_out_of_memory(error: BaseException | None) -> bool:
    while error and not isinstance(error, MemoryError):
        error = error.__context__
    return error is not None


def _printable(text: str) -> str:
    if len(text) > _MAX_ERROR_CHARACTERS:
        text = text[: _MAX_ERROR_CHARACTERS // 2] + text[-_MAX_ERROR_CHARACTERS // 2 :]
    return text.encode(errors="replace").decode()


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT_BYTES
