"""The streaming HTTP client that `baton chat`, `baton status` and all benchmarks use."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from io import BytesIO
from typing import Self, TypeVar

import aiohttp
from aiohttp.http import HttpProcessingError
from pydantic import AliasPath, BaseModel, Field, JsonValue, ValidationError

from baton.client.http import error_message
from baton.core.errors import BatonError
from baton_cli.flags import ServerSettings

Schema = TypeVar("Schema", bound=BaseModel)

COMPLETIONS, CHAT_COMPLETIONS = "/v1/completions", "/v1/chat/completions"
_MODELS = "/v1/models"
_API_ROUTE = re.compile(r"(/v1(/chat)?(/completions)?)?/*$")  # users often leave one on --url
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=900)
_KEEPALIVE_S = 2  # below uvicorn's 5 s, so that no request is sent on a connection as it closes


class ApiError(BatonError):
    """A request failed. `status` is set if the server refused it with an HTTP error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ChatDelta(BaseModel):
    """The text that one chunk adds to a chat message."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _ChunkChoice(BaseModel):
    text: str | None = None
    delta: ChatDelta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _PromptTokensDetails(BaseModel):
    cached_tokens: int | None = None


class _ChunkUsage(BaseModel):
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptTokensDetails | None = None


class StreamChunk(BaseModel):
    """One server-sent event of a text or chat completion, from any OpenAI-compatible server."""

    id: JsonValue = None
    choices: list[_ChunkChoice] | None = None
    usage: _ChunkUsage | None = None
    weight_version: str | None = None
    error: JsonValue = None


class _ModelList(BaseModel):
    first_id: str = Field(validation_alias=AliasPath("data", 0, "id"))


class _ModelCard(BaseModel):
    id: str
    max_model_len: int | None = None


class _ModelCards(BaseModel):
    data: list[_ModelCard]


@dataclass
class RecordedStream:
    """A response's bytes and arrival times. Parsing waits, so the client keeps up with any load."""

    reads: list[tuple[float, bytes]] = field(default_factory=list)
    num_events: int = 0
    is_finished: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait_for(self, num_events: int) -> None:
        """Waits until that many events have arrived, or the response has ended."""
        while self.num_events < num_events and not self.is_finished:
            self.changed.clear()
            await self.changed.wait()

    def chunks(self) -> Iterator[tuple[float, StreamChunk]]:
        """Yields each chunk with the `perf_counter` time at which it was complete."""
        partial_line = b""
        for time_s, data in self.reads:
            *lines, partial_line = (partial_line + data).split(b"\n")
            yield from ((time_s, chunk) for line in lines if (chunk := _parse_line(line)))

    def raw_events(self) -> list[str]:
        """Returns the text of each event before `[DONE]`. Raises if there is no `[DONE]`."""
        text = b"".join(data for _, data in self.reads).decode()
        *events, last = text.removesuffix("\n\n").split("\n\n")
        if last != "data: [DONE]":
            raise ApiError(f"the answer failed: {last[:300]}")
        return [f"{event}\n\n" for event in events]


class ApiClient:
    """A connection pool to one OpenAI-compatible server. Every failure raises `ApiError`."""

    def __init__(self, server: ServerSettings) -> None:
        self.server = server
        self._url = base_url(server.url)
        headers = {"content-type": "application/json"}
        if server.api_key:
            headers["authorization"] = f"Bearer {server.api_key}"
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S)
        self._session = aiohttp.ClientSession(
            connector=connector, headers=headers, timeout=_TIMEOUT
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str, schema: type[Schema]) -> Schema:
        async with self._request(path) as response:
            return _parse(schema, await response.read())

    async def model_name(self) -> str:
        """Returns --served-model-name, or else the first model that the server lists."""
        try:
            return self.server.served_model_name or (await self.get(_MODELS, _ModelList)).first_id
        except ApiError as error:
            raise ApiError(f"cannot list the models: {error}") from error

    async def max_model_len(self, model: str) -> int | None:
        """Returns the model's context length, if the server lists it."""
        try:
            cards = (await self.get(_MODELS, _ModelCards)).data
        except ApiError:
            return None
        return next((card.max_model_len for card in cards if card.id == model), None)

    @asynccontextmanager
    async def stream(self, path: str, body: bytes) -> AsyncIterator[AsyncIterator[StreamChunk]]:
        """Posts a request. Once its headers have arrived, gives its chunks as they come."""
        async with self._request(path, body) as response:
            if response.content_type == "application/json":
                raise ApiError(f"the answer is not a stream: {_excerpt(await response.read())}")
            yield (chunk async for line in response.content if (chunk := _parse_line(line)))

    async def record(
        self, path: str, body: bytes | BytesIO, stream: RecordedStream | None = None
    ) -> RecordedStream:
        """Posts a request and records its whole response. Pass `stream` to watch it meanwhile."""
        stream = stream or RecordedStream()
        try:
            async with self._request(path, body) as response:
                async for data in response.content.iter_any():
                    stream.reads.append((time.perf_counter(), data))
                    stream.num_events += data.count(b"\n\n")
                    stream.changed.set()
        finally:
            stream.is_finished = True
            stream.changed.set()
        return stream

    @asynccontextmanager
    async def _request(
        self, path: str, body: bytes | BytesIO | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, url = "GET" if body is None else "POST", self._url + path
        try:
            async with self._session.request(method, url, data=body) as response:
                if (status := response.status) != 200:
                    reason = error_message(await response.read())
                    hint = {401: "; check --api-key"}.get(status, "")
                    raise ApiError(f"HTTP {status} from {url}: {reason}{hint}", status)
                yield response
        except (aiohttp.ClientError, HttpProcessingError, TimeoutError, ValueError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ApiError(f"cannot talk to {url} ({cause}); check --url and the server") from error


def base_url(url: str) -> str:
    """Returns a server's address with a scheme, and without the route that `url` may end in."""
    return _API_ROUTE.sub("", url if "://" in url else f"http://{url}")


def _parse_line(line: bytes) -> StreamChunk | None:
    """Parses one line of a stream. Returns None for `[DONE]` and for lines without data."""
    if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
        return None
    if (chunk := _parse(StreamChunk, data)).error:
        raise ApiError(f"the answer failed: {error_message(data)}")
    return chunk


def _parse(schema: type[Schema], data: bytes) -> Schema:
    try:
        return schema.model_validate_json(data)
    except ValidationError as error:
        problem = f"the server does not answer as OpenAI's API does ({_excerpt(data)})"
        raise ApiError(f"{problem}; check --url") from error


def _excerpt(data: bytes) -> str:
    return data[:300].decode(errors="replace")
