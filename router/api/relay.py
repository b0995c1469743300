"""Writes a stream's chunks as their tokens arrive, without waking its task for each."""

import types
from collections.abc import Generator
from typing import Any

from starlette.types import Send

from router.api.openai.encoders.base import ResponseEncoder
from router.outputs.choice import OutputDelta
from router.requests.stream import RequestStream

_Steps = Generator[Any, None, None]


async def relay(reply: ResponseEncoder[Any], answer: RequestStream, send: Send) -> None:
    """Returns when the answer has news to take, and all that came before has been sent."""
    held_up: list[tuple[_Steps, object]] = []

    def pass_on(piece: OutputDelta) -> bool:
        message = {"type": "http.response.body", "body": reply.chunks((piece,)), "more_body": True}
        sending = send(message).__await__()
        for awaited in sending:  # it waits only for a client that has fallen behind
            held_up.append((sending, awaited))
            return False
        return True

    answer.pass_on = pass_on
    try:
        await answer.news
    finally:
        answer.pass_on = None
    for sending, awaited in held_up:
        await _finish(sending, awaited)


@types.coroutine
def _finish(begun: _Steps, awaited: object) -> _Steps:
    """Hands a coroutine that has run up to its first wait to the calling task."""
    yield awaited
    yield from begun
