"""The messages between a sandbox process and its owner, and the socket that carries them."""

import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, get_type_hints

from msgspec import Raw, Struct, msgpack

from baton.core import packed_ids
from baton.core.errors import ContextOverflow

# The owner sends its fork server one of two messages:
# - FORK and a socket. The reply holds the pid of a new sandbox process.
# - A pid to kill. The reply holds its exit code and the request field that it was working on.
INT64 = struct.Struct("q")
FIELD_NAME = struct.Struct("128p")
FORK_SERVER_REPLY = struct.Struct(INT64.format + FIELD_NAME.format)
FORK = 0

# A request's token ids are the one type that needs a hook.
_ENCODER = msgpack.Encoder(enc_hook=packed_ids.PackedIds.tobytes)


@dataclass(frozen=True)
class CallBudget:
    """The processor time and memory that one call may use, and the size of its result."""

    cpu_s: float
    memory_bytes: int  # how far the process may have grown since it was forked
    result_bytes: int = 80 << 20


class CallRequest(Struct):
    """Asks a sandbox process to run one method of its handler."""

    method: str
    arguments: Raw
    budget: CallBudget


class Result(Struct, tag=True):
    """The call returned a value."""

    value: Raw
    grown_bytes: int  # the process's peak resident memory, less its size at the fork


class RequestFailure(Struct, tag=True):
    """The call raised a `RequestError`."""

    message: str
    param: str | None
    status: int
    overflow: ContextOverflow | None  # of a `ContextLengthError`
    grown_bytes: int


class OutOfMemory(Struct, tag=True):
    """The call went over its memory budget."""


class UnexpectedError(Struct, tag=True):
    """The call raised any other exception."""

    traceback: str


CallReply = Result | RequestFailure | OutOfMemory | UnexpectedError


class Channel:
    """Carries length-prefixed messages. Raises `EOFError` or `OSError` if the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._reader = connection.makefile("rb")

    def send(self, message: CallRequest | CallReply) -> None:
        frame = bytearray(INT64.size)
        _ENCODER.encode_into(message, frame, INT64.size)
        INT64.pack_into(frame, 0, len(frame) - INT64.size)
        self.socket.sendall(frame)

    def receive(self, kind: Any) -> Any:
        [size_bytes] = INT64.unpack(self._read(INT64.size))
        return decode(self._read(size_bytes), kind)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def _read(self, size_bytes: int) -> bytes:
        if len(data := self._reader.read(size_bytes)) < size_bytes:
            raise EOFError
        return data


def encode(value: object) -> Raw:
    return Raw(_ENCODER.encode(value))


def decode(data: bytes | Raw, kind: Any) -> Any:
    return _decoder(kind).decode(data)


@cache
def signature(method: Callable[..., object]) -> tuple[Any, Any]:
    """Returns the type of a method's arguments, as a tuple, and the type of its result."""
    hints = get_type_hints(method)
    result = hints.pop("return")
    return tuple.__class_getitem__(tuple(hints.values())), result


@cache
def _decoder(kind: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(kind, dec_hook=lambda _, data: packed_ids.from_bytes(data))
