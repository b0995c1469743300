"""Reads and prepares bodies, so that a costly one holds up no stream and no ordinary request."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import TypeVar

from starlette.requests import Request

from baton.core.errors import RequestError
from router.api.bodies.base import Body
from router.cluster import Cluster

B = TypeVar("B", bound=Body)
T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
_INLINE_BYTES = 2 << 10  # these take less time to prepare than to hand to a thread
_HUGE_BYTES = 1 << 20  # tokenizing takes a hundred times a text's size, so these take turns


class Intake:
    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(4)
        self._slow = ThreadPoolExecutor(4)  # grammars, and templates that clients bring
        self._huge = ThreadPoolExecutor(1)

    async def take(
        self, http: Request, kind: type[B], prepare: Callable[[B, int], T], max_len: int
    ) -> tuple[B, T]:
        data = await _read(http)
        run = asyncio.get_running_loop().run_in_executor
        is_short, is_huge = len(data) < _INLINE_BYTES, len(data) >= _HUGE_BYTES
        threads = self._huge if is_huge else self._ordinary
        body = kind.parse(data) if is_short else await run(threads, kind.parse, data)
        if body.is_slow and not is_huge:
            threads = self._slow
        elif is_short:
            return body, prepare(body, max_len)
        return body, await run(threads, prepare, body, max_len)


def max_model_len(cluster: Cluster) -> int:
    if not cluster.started.is_set():
        raise RequestError("the cluster is starting", status=HTTPStatus.SERVICE_UNAVAILABLE)
    return cluster.max_model_len


async def _read(http: Request) -> bytes:
    data = bytearray()
    async for part in http.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise RequestError(
                f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", status=HTTPStatus(413)
            )
    return bytes(data)
