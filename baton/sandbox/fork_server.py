"""The fork server's process, and the sandbox processes that it forks.

The server builds a handler once, which may take seconds, and never sees a client's input. A sandbox
process inherits the handler, so replacing one takes milliseconds.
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

from baton.core.errors import ContextLengthError, RequestError
from baton.sandbox import protocol
from baton.sandbox.protocol import (
    FIELD_NAME,
    FORK,
    FORK_SERVER_REPLY,
    INT64,
    CallBudget,
    CallReply,
    CallRequest,
    Channel,
)

_MAX_ERROR_CHARACTERS = 4000
_YOUNG_OBJECTS = 20_000  # a call's objects die when it ends, so collecting earlier is wasted
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024

# Holds the current field's name. The fork server shares it, and reads it if the process dies.
_field_page: ContextVar[mmap.mmap | None] = ContextVar("field_page", default=None)


def set_current_field(field: str) -> None:
    """Sets the request field to name if the call overruns. Outside a sandbox it does nothing."""
    if page := _field_page.get():
        FIELD_NAME.pack_into(page, 0, field.encode())


def serve_forks() -> None:
    """Builds the handler, then forks and kills sandbox processes as the owner asks.

    The command line has the handler's class and a socket. Standard input has its arguments.
    """
    kind, control = resolve_name(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
    types, _ = protocol.signature(kind.__init__)
    handler = kind(*TypeAdapter(types).validate_json(sys.stdin.buffer.read()))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.freeze()  # a collection in a child would copy every page that it shares
    gc.set_threshold(_YOUNG_OBJECTS)
    field_pages: dict[int, mmap.mmap] = {}
    with suppress(ConnectionError):
        while (message := socket.recv_fds(control, INT64.size, 1))[0]:
            [pid] = INT64.unpack(message[0])
            if pid == FORK:
                page = mmap.mmap(-1, FIELD_NAME.size)
                with socket.socket(fileno=message[1][0]) as connection:
                    if not (pid := os.fork()):
                        control.close()
                        _field_page.set(page)
                        _serve_calls(handler, Channel(connection))
                field_pages[pid] = page
                control.sendall(FORK_SERVER_REPLY.pack(pid, b""))
            else:
                control.sendall(
                    FORK_SERVER_REPLY.pack(_kill(pid), *FIELD_NAME.unpack(field_pages.pop(pid)))
                )
    for pid in field_pages:  # the owner is gone
        _kill(pid)
    os._exit(0)


def _kill(pid: int) -> int:
    """Kills a child and returns its exit code. Only this reaps one, so its pid is not reused."""
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve_calls(handler: object, channel: Channel) -> NoReturn:
    try:
        # What a native library prints as it dies may quote the client's text.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        mapped_bytes, resident_bytes = psutil.Process().memory_info().vms, _peak_bytes()
        while True:
            request = channel.receive(CallRequest)
            set_current_field("")
            _apply_budget(request.budget, mapped_bytes)
            reply = _run(handler, request, resident_bytes)
            signal.setitimer(signal.ITIMER_PROF, 0)
            channel.send(reply)
    except MemoryError:
        os.abort()  # as native code does
    finally:
        os._exit(0)


def _apply_budget(budget: CallBudget, mapped_bytes: int) -> None:
    """Has the kernel enforce the budget, so that it holds inside native code too."""
    signal.setitimer(signal.ITIMER_PROF, budget.cpu_s)  # its signal ends the process
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(ValueError):  # the hard limit is lower still, or the system has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + budget.memory_bytes, hard))


def _run(handler: object, request: CallRequest, resident_bytes: int) -> CallReply:
    method = getattr(type(handler), request.method)
    try:
        arguments = protocol.decode(request.arguments, protocol.signature(method)[0])
        value = protocol.encode(method(handler, *arguments))
        if len(value) > (limit := request.budget.result_bytes):
            raise RequestError(
                f"the request comes to {len(value):,} bytes once it is prepared; "
                f"the limit is {limit >> 20} MiB"
            )
        return protocol.Result(value, _peak_bytes() - resident_bytes)
    except BaseException as error:  # a panic in a Rust library is no `Exception`
        if _is_out_of_memory(error):
            return protocol.OutOfMemory()
        if isinstance(error, RequestError):
            message, param = _printable(str(error)), error.param and _printable(error.param)
            overflow = error.overflow if isinstance(error, ContextLengthError) else None
            return protocol.RequestFailure(
                message, param, error.status, overflow, _peak_bytes() - resident_bytes
            )
        if not isinstance(error, Exception):
            os._exit(1)
        return protocol.UnexpectedError(_printable(traceback.format_exc(limit=-10, chain=False)))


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
