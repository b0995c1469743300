"""Sends an answer over HTTP, and stops generating it when the client leaves."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.core.errors import RequestError
from router.api.json_encoding import encode_error, event, in_thread
from router.api.openai.encoders.base import ResponseEncoder
from router.api.relay import relay
from router.requests.stream import RequestStream

log = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]

Writer = Callable[[RequestStream, Send], Awaitable[None]]


def json_response(data: bytes) -> Response:
    return Response(data, media_type="application/json")


_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def error_response(cause: Exception) -> Response:
    error = _for_client(cause)
    headers = _ERROR_HEADERS.get(error.status)
    return Response(encode_error(error), error.status, headers, "application/json")


class AnswerResponse(Response):
    """Nothing is sent before the first token, so an early failure still gets its own status."""

    def __init__(self, generate: Callable[[], RequestStream], write: Writer) -> None:
        super().__init__()
        self._generate = generate
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._generate()
        writing = asyncio.ensure_future(self._write(answer, send))
        leaving = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait((writing, leaving), return_when="FIRST_COMPLETED")
            if writing.done():
                writing.result()
        finally:
            writing.cancel()
            leaving.cancel()
            answer.close()


async def send_json(data: bytes, send: Send) -> None:
    headers = json_response(data).raw_headers
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": data})


async def send_whole(reply: ResponseEncoder[Any], answer: RequestStream, send: Send) -> None:
    pieces = await answer.whole()
    if reply.is_bulky(pieces):
        await send_json(await in_thread(reply.whole, pieces), send)
    else:
        await send_json(reply.whole(pieces), send)


async def send_stream(reply: ResponseEncoder[Any], answer: RequestStream, send: Send) -> None:
    may_be_bulky = reply.may_be_bulky
    await answer.news
    pieces = answer.take()
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while True:
            if may_be_bulky and reply.is_bulky(pieces):
                data = await in_thread(reply.chunks, pieces)
            else:
                data = reply.chunks(pieces)
            if answer.is_over:
                break
            await send({"type": "http.response.body", "body": data, "more_body": True})
            await (answer.news if may_be_bulky else relay(reply, answer, send))
            pieces = answer.take()
        if may_be_bulky:  # joining it to the ending would copy it
            await send({"type": "http.response.body", "body": data, "more_body": True})
            data = b""
        ending = data + reply.ending()
    except Exception as error:
        ending = event(encode_error(_for_client(error)))
    await send({"type": "http.response.body", "body": ending})


def _for_client(error: Exception) -> RequestError:
    match error:
        case RequestError():
            return error
        case HTTPException():
            return RequestError(error.detail, status=HTTPStatus(error.status_code))
        case ClientDisconnect():
            return RequestError("the body was cut short")
        case _:
            log.error("a request failed", exc_info=error)
            return RequestError("internal error", status=HTTPStatus.INTERNAL_SERVER_ERROR)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
