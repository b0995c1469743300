"""Reads the X-Request-Id header of a request, and puts one on each response."""

import re
import uuid
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

REQUEST_ID_HEADER = "x-request-id"
RESPONSE_ID = "baton.response_id"  # the scope's key for the id of the request that was queued
_HEADER_NAME = REQUEST_ID_HEADER.encode()
_VALID_ID = re.compile(r"[!-~]([ -~]{0,254}[!-~])?")  # printable ASCII, up to 256 characters


def given_request_id(scope: Scope) -> str | None:
    """Returns the id in the request's header, if it has a valid one."""
    for name, value in scope["headers"]:
        if name == _HEADER_NAME:
            return _if_valid(value.decode("latin-1"))
    return None


def with_request_id_header(app: ASGIApp) -> ASGIApp:
    """Answers with the client's id, or else with the response's, or else with a new one."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        def send_with_header(message: Message) -> Awaitable[None]:  # no coroutine for each chunk
            if message["type"] == "http.response.start":
                known = given_request_id(scope) or _if_valid(scope.get(RESPONSE_ID, ""))
                header = _HEADER_NAME, (known or str(uuid.uuid4())).encode()
                message["headers"] = [*message.get("headers", ()), header]
            return send(message)

        await app(scope, receive, send_with_header)

    return serve


def _if_valid(request_id: str) -> str | None:
    return request_id if _VALID_ID.fullmatch(request_id) else None
