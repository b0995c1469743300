"""The messages between a worker process and its owner, and the socket that carries them."""

import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, get_type_hints

from msgspec import Raw, Struct, msgpack

from baton.core import packed_ids

# The owner sends its fork server FORK with a socket, and the answer has a process id. Or it sends a
# process id, and the answer has that worker's exit code, once it is killed, and the field to blame.
NUMBER = struct.Struct("q")
FIELD = struct.Struct("128p")
ANSWER = struct.Struct(NUMBER.format + FIELD.format)
FORK = 0

# A request's token ids are the one type that needs a hook.
_ENCODER = msgpack.Encoder(enc_hook=packed_ids.PackedIds.tobytes)


@dataclass(frozen=True)
class CallBudget:
    cpu_s: float  # for one call
    memory_bytes: int  # by which the worker may have grown since it was forked


class Order(Struct):
    method: str
    arguments: Raw
    budget: CallBudget


class Result(Struct, tag=True):
    value: Raw
    grown_bytes: int  # the worker's peak resident memory, less what it was forked with


class Refusal(Struct, tag=True):
    """The call raised a `RequestError`."""

    message: str
    param: str | None
    status: int
    grown_bytes: int


class OutOfMemory(Struct, tag=True):
    pass


class Bug(Struct, tag=True):
    traceback: str


Report = Result | Refusal | OutOfMemory | Bug


class Channel:
    """Raises `EOFError` or `OSError` when the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._reader = connection.makefile("rb")

    def send(self, message: Order | Report) -> None:
        frame = bytearray(NUMBER.size)
        _ENCODER.encode_into(message, frame, NUMBER.size)
        NUMBER.pack_into(frame, 0, len(frame) - NUMBER.size)
        self.socket.sendall(frame)

    def receive(self, kind: Any) -> Any:
        [size_bytes] = NUMBER.unpack(self._read(NUMBER.size))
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
    """The type of a method's arguments, as a tuple, and the type of its result."""
    hints = get_type_hints(method)
    result = hints.pop("return")
    return tuple.__class_getitem__(tuple(hints.values())), result


@cache
def _decoder(kind: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(kind, dec_hook=lambda _, data: packed_ids.from_bytes(data))
