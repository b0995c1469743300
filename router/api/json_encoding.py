"""JSON as it goes out: in ASCII only, since some clients split lines at U+2028 and its like."""

import asyncio
import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from itertools import islice
from threading import Event
from typing import TypeVar

from baton.core.errors import RequestError

T = TypeVar("T")
Json = dict[str, object]

MAX_ERROR_CHARACTERS = 1000
_SLICE = 256  # items of a list that are encoded at once
_TEXT_SLICE = 1 << 18  # characters
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=list)


def encode(data: object) -> bytes:
    """An iterator or an array is written as a list."""
    return _ENCODER.encode(data).encode()


def slices(data: object) -> Iterator[bytes]:
    """The same bytes, in pieces that each take little time. Of an iterator, little is held."""
    if isinstance(data, dict):
        yield from _joined(b"{}", (_member(key, value) for key, value in data.items()))
    elif isinstance(data, str) and len(data) > _TEXT_SLICE:
        yield b'"'
        for at in range(0, len(data), _TEXT_SLICE):
            yield encode(data[at : at + _TEXT_SLICE])[1:-1]
        yield b'"'
    elif isinstance(data, list) and data and isinstance(data[0], dict) and "index" in data[0]:
        yield from _joined(b"[]", map(slices, data))  # choices, each of any size
    elif isinstance(data, list | tuple | array | Iterator):
        items = iter(data)
        batches = iter(lambda: list(islice(items, _SLICE)), [])
        yield from _joined(b"[]", ([encode(batch)[1:-1]] for batch in batches))
    else:
        yield encode(data)


def encode_in_slices(data: object, is_unwanted: Callable[[], bool] = lambda: False) -> bytes:
    """For a thread: the encoder holds the GIL for the whole of each call."""
    written = BytesIO()
    for piece in slices(data):
        if is_unwanted():
            raise asyncio.CancelledError
        written.write(piece)
    return written.getvalue()


async def in_thread(write: Callable[[T, Callable[[Json], bytes]], bytes], pieces: T) -> bytes:
    """Calls `write` with an encoder that gives up as soon as this task is cancelled."""
    ended = Event()
    try:
        return await asyncio.to_thread(write, pieces, lambda d: encode_in_slices(d, ended.is_set))
    finally:
        ended.set()


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def encode_error(error: RequestError) -> bytes:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    code, param = error.status.name.lower(), error.param and _shortened(error.param)
    fields = {"message": _shortened(str(error)), "type": kind, "param": param, "code": code}
    return encode({"error": fields})


def _shortened(text: str) -> str:
    """An error may quote a client's text, and usually ends with the advice."""
    half = (MAX_ERROR_CHARACTERS - 3) // 2
    return text if len(text) <= MAX_ERROR_CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _member(key: object, value: object) -> Iterator[bytes]:
    yield encode(key) + b":"
    yield from slices(value)


def _joined(brackets: bytes, members: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield brackets[:1]
    for index, member in enumerate(members):
        if index:
            yield b","
        yield from member
    yield brackets[1:]
