"""Sends an answer over HTTP, and stops generating it when the client leaves."""

import asyncio
import json
from collections.abc import Callable

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.core.errors import RequestError
from router.answer import Answer, Piece
from router.api.replies import Reply, error_json, event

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

    def __init__(self, reply: Reply, generate: Callable[[], Answer]) -> None:
        super().__init__()
        self._reply = reply
        self._generate = generate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._generate()
        answering = asyncio.create_task(
            self._stream(answer, send, scope[_SERVER_SEND])
            if self._reply.body.stream
            else self._whole(answer, scope, receive, send)
        )
        leaving = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            answer.close()

    async def _whole(self, answer: Answer, scope: Scope, receive: Receive, send: Send) -> None:
        pieces: list[Piece] = []
        while not (pieces and pieces[-1].finish_reason):
            await answer.news
            pieces.append(answer.take())
        await JSONResponse(self._reply.whole(pieces))(scope, receive, send)

    async def _stream(self, answer: Answer, send: Send, server_send: Send) -> None:
        reply = self._reply
        await answer.news
        piece = answer.take()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not piece.finish_reason:
                chunk = reply.chunk(piece)
                await server_send({"type": "http.response.body", "body": chunk, "more_body": True})
                await answer.news
                piece = answer.take()
        except RequestError as error:
            ending = event(error_json(error))
        else:
            ending = reply.chunk(piece)
            if reply.body.stream_options.include_usage:
                ending += reply.usage_chunk()
            ending += b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": ending})


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
