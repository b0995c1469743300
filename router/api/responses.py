"""Sends an answer over HTTP, and stops generating it when the client leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.core.errors import RequestError
from router.api.replies import Reply, error_json, event
from router.generation import Piece

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]
_SERVER_SEND = "baton.server_send"


def with_server_send(app: ASGIApp) -> ASGIApp:
    """Lets chunks skip the framework's wrappers of `send`, which only watch for the headers.

    A middleware that changes bodies must go outside this.
    """

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SERVER_SEND] = send
        await app(scope, receive, send)

    return wrapped


def error_response(error: RequestError) -> Response:
    headers = {"www-authenticate": "Bearer"} if error.status == 401 else None
    # Escaped to ASCII, since the message may quote anything that a client sent.
    return Response(json.dumps(error_json(error)), error.status, headers, "application/json")


class AnswerResponse(Response):
    """Nothing is sent before the first token, so an early failure still gets its own status."""

    def __init__(self, reply: Reply, pieces: AsyncGenerator[Piece]) -> None:
        super().__init__()
        self._reply = reply
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces):
            if self._reply.body.stream:
                await self._stream(await anext(self._pieces), send, scope[_SERVER_SEND])
            else:
                whole = self._reply.whole([piece async for piece in self._pieces])
                await JSONResponse(whole)(scope, receive, send)

    async def _stream(self, first: Piece, send: Send, server_send: Send) -> None:
        def write(data: bytes, more: bool = True) -> Awaitable[None]:
            return server_send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(self._reply.chunk(first))
        try:
            async for piece in self._pieces:
                await write(self._reply.chunk(piece))
        except RequestError as error:
            await write(event(error_json(error)), more=False)
            return
        if self._reply.body.stream_options.include_usage:
            await write(self._reply.usage_chunk())
        await write(b"data: [DONE]\n\n", more=False)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
