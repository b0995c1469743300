"""Reads and prepares bodies, so that a large one holds up no stream and no ordinary request."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import TypeVar

from starlette.requests import Request

from baton.core.errors import RequestError

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
_INLINE_BYTES = 2 << 10  # these take less time to prepare than to hand to a thread
_HUGE_BYTES = 1 << 20  # tokenizing takes a hundred times a text's size, so these take turns


class Intake:
    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(4)
        self._huge = ThreadPoolExecutor(1)

    async def take(self, http: Request, prepare: Callable[[bytes, int], T], max_len: int) -> T:
        data = await _read(http)
        if len(data) < _INLINE_BYTES:
            return prepare(data, max_len)
        threads = self._ordinary if len(data) < _HUGE_BYTES else self._huge
        return await asyncio.get_running_loop().run_in_executor(threads, prepare, data, max_len)


async def _read(http: Request) -> bytes:
    data = bytearray()
    async for part in http.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise RequestError(
                f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", status=HTTPStatus(413)
            )
    return bytes(data)
