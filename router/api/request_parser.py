"""Reads and prepares bodies, so that a costly one holds up no stream and no ordinary request.

The router itself prepares only a short body of plain text or ids. Any other goes to a
worker process, which has a budget of time and memory, and is killed if the client leaves.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from baton.core.errors import RequestError
from baton.sandbox.pool import SandboxCall, SandboxPool
from baton.sandbox.process import ExitCause, SandboxError
from baton.sandbox.protocol import CallBudget
from router.api import parser_worker
from router.api.body import Body, QueuedBody
from router.api.openai.schemas.reading import DetokenizeBody, TokenizeBody
from router.api.parser_worker import Downloads, ParserWorker, Prepared
from router.cluster.connection import ClusterConnection
from router.inputs.media.fetcher import MediaFetcher
from router.inputs.processor import InputProcessor
from router.requests.stream import PreparedRequest

B = TypeVar("B", bound=Body)
Q = TypeVar("Q", bound=QueuedBody)
T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
MEMORY_BYTES = 352 << 20  # for a worker. The router holds a few copies of the body besides
# Processor time and workers of each lane. A body that runs out of time starts again in the next.
# So a costly body holds a worker of the first lane only briefly.
LANES = (0.25, 4), (1.0, 4), (4.0, 2)
# Of the bodies that are being read or prepared. Those of 1 MiB and more count apart from the rest.
MAX_PENDING_BYTES = 128 << 20
WAIT_S = 120.0  # for a worker's result, its queue included
_BUDGET_TOKENS = 1 << 18  # past this --max-model-len, the budgets grow in proportion
_INLINE_BYTES = 2 << 10  # these take less time to prepare than to hand to a thread
_THREAD_BYTES = 64 << 10  # on these, the trip to a worker would be a noticeable part
_LONG_BYTES = 256 << 10  # a text of this size needs the second lane
_LARGE_BYTES = 1 << 20  # and one of this size the third
_SMALL_VOCABULARY = 10_000  # its tokenizer loads in no time, so it can wait until it is needed


class RequestParser:
    def __init__(self, model: InputProcessor) -> None:
        self._model = model
        self._sources = MediaFetcher(model.settings)
        self._threads = ThreadPoolExecutor(4, "intake")
        server = parser_worker.fork_server(model)
        self._lanes = [(cpu_s, SandboxPool(server, workers)) for cpu_s, workers in LANES]
        self._pending_bytes = {False: 0, True: 0}  # by whether the bodies are large
        if model.config.vocab_size > _SMALL_VOCABULARY:
            self._lanes[0][1].start()
        model.decoding.load()

    async def submission(
        self, http: Request, kind: type[Q], max_len: int
    ) -> tuple[Q, PreparedRequest]:
        """The body may have only the fields that its reply needs."""
        async with self.body(http) as data:
            if here := await self._if_cheap(kind, data, parser_worker.submission, max_len):
                return here
            prepared = await _while_connected(http, self._prepare(kind, data, max_len))
        assert prepared.submission
        submission = replace(prepared.submission, decoding=self._model.decoding)
        return kind.model_validate_json(prepared.json), submission

    async def reply(
        self, http: Request, kind: type[TokenizeBody | DetokenizeBody], max_len: int
    ) -> bytes:
        """The whole reply, for a route that needs no node."""
        async with self.body(http) as data:
            if here := await self._if_cheap(kind, data, parser_worker.reply, max_len):
                return here[1]
            return (await _while_connected(http, self._prepare(kind, data, max_len))).json

    @asynccontextmanager
    async def body(self, http: Request) -> AsyncIterator[bytes]:
        """Reads a body, which counts as pending from its first byte until the block ends."""
        parts, size_bytes, pending = list[bytes](), 0, self._pending_bytes
        try:
            async for part in http.stream():
                parts.append(part)
                pending[size_bytes >= _LARGE_BYTES] -= size_bytes
                size_bytes += len(part)
                pending[size_bytes >= _LARGE_BYTES] += size_bytes
                _check_size(size_bytes, pending[size_bytes >= _LARGE_BYTES])
            parts = [b"".join(parts)]
            yield parts[0]
        finally:
            pending[size_bytes >= _LARGE_BYTES] -= size_bytes

    async def parse(self, http: Request, kind: type[B], data: bytes) -> B:
        """For an operator's route. The router sees a large body only once it is known to fit."""
        if len(data) < _INLINE_BYTES:
            return kind.parse(data)

        def check(pool: SandboxPool[ParserWorker], budget: CallBudget) -> SandboxCall[bytes]:
            return pool.submit(budget, ParserWorker.check, parser_worker.name_of(kind), data)

        checked = await _while_connected(http, self._in_worker(check, data, 0))
        return await asyncio.to_thread(kind.model_validate_json, checked)

    async def _if_cheap(
        self,
        kind: type[B],
        data: bytes,
        prepare: Callable[[InputProcessor, B, int], T],
        max_len: int,
    ) -> tuple[B, T] | None:
        """Prepares a body in this process, unless it needs a worker."""

        def attempt() -> tuple[B, T] | None:
            body = kind.parse(data)
            return None if body.is_slow else (body, prepare(self._model, body, max_len))

        if len(data) < _INLINE_BYTES:
            return attempt()
        if len(data) >= _THREAD_BYTES or b'"tools"' in data:  # which saves parsing it twice
            return None
        return await asyncio.get_running_loop().run_in_executor(self._threads, attempt)

    async def _prepare(self, kind: type[Body], data: bytes, max_len: int) -> Prepared:
        name, files = parser_worker.name_of(kind), list[bytes]()

        def prepare(
            pool: SandboxPool[ParserWorker], budget: CallBudget
        ) -> SandboxCall[Prepared | Downloads]:
            return pool.submit(budget, ParserWorker.prepare, name, data, max_len, files)

        while isinstance(outcome := await self._in_worker(prepare, data, max_len), Downloads):
            files = await self._sources.fetch_all(outcome.links)
        return outcome

    async def _in_worker(
        self,
        submit: Callable[[SandboxPool[ParserWorker], CallBudget], SandboxCall[T]],
        data: bytes,
        max_len: int,
    ) -> T:
        scale = max(max_len / _BUDGET_TOKENS, 1)
        memory_bytes = int(MEMORY_BYTES * scale)
        # A file's size says little about its cost, so it starts in the first lane.
        text_bytes = 0 if b";base64," in data else len(data)
        first = (text_bytes >= _LONG_BYTES) + (text_bytes >= _LARGE_BYTES)
        *quick, (most_cpu_s, last) = self._lanes[first:]
        try:
            async with asyncio.timeout(WAIT_S):
                for cpu_s, pool in quick:
                    try:
                        return await submit(pool, CallBudget(cpu_s, memory_bytes)).result()
                    except SandboxError as error:
                        if error.cause is not ExitCause.TIME:
                            raise
                budget = CallBudget(round(most_cpu_s * scale, 1), memory_bytes)
                return await submit(last, budget).result()
        except TimeoutError:
            raise RequestError(
                f"the router could not prepare the body within {WAIT_S:g} s, as it has too many "
                "costly ones; try again later",
                status=HTTPStatus.TOO_MANY_REQUESTS,
            ) from None


async def _while_connected(http: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work if the client leaves. The body must have been read."""
    working = asyncio.create_task(work)
    leaving = asyncio.ensure_future(http.receive())  # only a disconnect can follow the body
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def max_model_len(cluster: ClusterConnection) -> int:
    if not cluster.started.is_set():
        raise RequestError(
            "the cluster is starting: this router is waiting for its nodes",
            status=HTTPStatus.SERVICE_UNAVAILABLE,
        )
    return cluster.max_model_len


def _check_size(size_bytes: int, pending_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise RequestError(
            f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", status=HTTPStatus(413)
        )
    if pending_bytes > MAX_PENDING_BYTES and size_bytes >= _THREAD_BYTES:
        raise RequestError(
            f"the router already holds {MAX_PENDING_BYTES >> 20} MiB of bodies like this one that "
            "it has yet to prepare; try again later",
            status=HTTPStatus.TOO_MANY_REQUESTS,
        )


async def body_or_query(http: Request, kind: type[B]) -> B:
    """With no body, the query stands in for one, as vLLM and FastDeploy have it."""
    intake: RequestParser = http.app.state.intake
    async with intake.body(http) as data:
        if data and not data.isspace():
            if http.query_params:
                raise RequestError("give the fields in the body or in the query, not in both")
            return await intake.parse(http, kind, data)
    values: defaultdict[str, list[str]] = defaultdict(list)
    for key, value in http.query_params.multi_items():
        values[key].append(value)
    fields = {key: ",".join(each) for key, each in values.items()}
    return await intake.parse(http, kind, json.dumps(fields).encode())
