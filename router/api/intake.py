"""Reads and prepares bodies, so that a costly one holds up no stream and no ordinary request."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import TypeVar

from starlette.requests import Request

from baton.core.errors import RequestError
from router.api.bodies.base import Body
from router.api.bodies.generating import ChatBody
from router.api.bodies.reading import TokenizeBody
from router.cluster import Cluster
from router.media.attachments import Attacher, Attachment

B = TypeVar("B", bound=Body)
C = TypeVar("C", ChatBody, TokenizeBody)
T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
_INLINE_BYTES = 2 << 10  # these take less time to prepare than to hand to a thread
_HUGE_BYTES = 1 << 20  # tokenizing takes a hundred times a text's size, so these take turns


class Intake:
    def __init__(self, attacher: Attacher) -> None:
        self._attacher = attacher
        self._ordinary = ThreadPoolExecutor(4)
        self._slow = ThreadPoolExecutor(4)  # grammars, and templates that clients bring
        self._huge = ThreadPoolExecutor(1)

    async def take(
        self, http: Request, kind: type[B], prepare: Callable[[B, int], T], max_len: int
    ) -> tuple[B, T]:
        def parse_and_prepare(data: bytes) -> tuple[B, T | None]:
            body = kind.parse(data)  # in one go, which saves a trip to the thread
            return body, None if body.is_slow else prepare(body, max_len)

        data = await read_body(http)
        body, prepared = await _run(self._threads(data), parse_and_prepare, data)
        if prepared is None:
            prepared = await _run(self._threads(data, is_slow=True), prepare, body, max_len)
        return body, prepared

    async def take_conversation(
        self,
        http: Request,
        kind: type[C],
        prepare: Callable[[C, int, list[Attachment]], T],
        max_len: int,
    ) -> tuple[C, T]:
        """As `take`, and fetches its images and videos on the way."""
        data = await read_body(http)
        body = await _run(self._threads(data), kind.parse, data)
        threads = self._threads(data, body.is_slow)
        attachments = await self._attacher.load(body.links, body.cache_salt, max_len)
        return body, await _run(threads, prepare, body, max_len, attachments)

    def _threads(self, data: bytes, is_slow: bool = False) -> ThreadPoolExecutor | None:
        if len(data) >= _HUGE_BYTES:
            return self._huge
        if is_slow:
            return self._slow
        return None if len(data) < _INLINE_BYTES else self._ordinary


async def _run(threads: ThreadPoolExecutor | None, work: Callable[..., T], *given: object) -> T:
    if threads is None:
        return work(*given)
    return await asyncio.get_running_loop().run_in_executor(threads, work, *given)


def max_model_len(cluster: Cluster) -> int:
    if not cluster.started.is_set():
        raise RequestError(
            "the cluster is starting: this router is waiting for its nodes",
            status=HTTPStatus.SERVICE_UNAVAILABLE,
        )
    return cluster.max_model_len


async def read_body(http: Request) -> bytes:
    data = bytearray()
    async for part in http.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise RequestError(
                f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", status=HTTPStatus(413)
            )
    return bytes(data)


async def body_or_query(http: Request, kind: type[B]) -> B:
    """With no body, the query stands in for one, as vLLM and FastDeploy have it."""
    if data := (await read_body(http)).strip():
        if http.query_params:
            raise RequestError("give the fields in the body or in the query, not in both")
        return kind.parse(data)
    query = http.query_params
    return kind.parse(json.dumps({key: ",".join(query.getlist(key)) for key in query}).encode())
