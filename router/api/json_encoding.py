"""Encodes responses as JSON. It writes only ASCII, since some clients split lines at U+2028."""

import asyncio
import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import BytesIO
from itertools import islice
from threading import Event
from typing import TypeVar

T = TypeVar("T")
Json = dict[str, object]
JsonEncoder = Callable[[Json], bytes]

_SLICE_ITEMS = 256
_SLICE_CHARACTERS = 1 << 18
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=list)


def encode(data: object) -> bytes:
    """Returns compact JSON. An iterator or an array is written as a list."""
    return _ENCODER.encode(data).encode()


def encode_in_slices(data: object, is_cancelled: Callable[[], bool] = lambda: False) -> bytes:
    """Returns the same as `encode`, but in short calls, each of which holds the GIL."""
    written = BytesIO()
    for piece in _slices(data):
        if is_cancelled():
            raise asyncio.CancelledError
        written.write(piece)
    return written.getvalue()


async def encode_in_thread(write: Callable[[T, JsonEncoder], bytes], data: T) -> bytes:
    """Runs `write` in a thread, with an encoder that stops as soon as this task is cancelled."""
    ended = Event()
    try:
        return await asyncio.to_thread(
            write, data, partial(encode_in_slices, is_cancelled=ended.is_set)
        )
    finally:
        ended.set()


def _slices(data: object) -> Iterator[bytes]:
    """Yields the JSON in pieces that are quick to make. It holds few of an iterator's items."""
    if isinstance(data, dict):
        yield from _joined(b"{}", (_member(key, value) for key, value in data.items()))
    elif isinstance(data, str) and len(data) > _SLICE_CHARACTERS:
        yield b'"'
        for start in range(0, len(data), _SLICE_CHARACTERS):
            yield encode(data[start : start + _SLICE_CHARACTERS])[1:-1]
        yield b'"'
    elif isinstance(data, list) and data and isinstance(data[0], dict) and "index" in data[0]:
        yield from _joined(b"[]", map(_slices, data))  # choices, each of which may be large
    elif isinstance(data, list | tuple | array | Iterator):
        items = iter(data)
        batches = iter(lambda: list(islice(items, _SLICE_ITEMS)), [])
        yield from _joined(b"[]", ([encode(batch)[1:-1]] for batch in batches))
    else:
        yield encode(data)


def _member(key: object, value: object) -> Iterator[bytes]:
    yield encode(key) + b":"
    yield from _slices(value)


def _joined(brackets: bytes, members: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield brackets[:1]
    for index, member in enumerate(members):
        if index:
            yield b","
        yield from member
    yield brackets[1:]
