"""Takes the routes that carry the load past the framework, which they need only for /docs.

Its layers cost each request more than all our own work on it, and wrap every chunk's `send`.
"""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from router.api.sending import error_response


def with_shortcut(
    app: ASGIApp,
    api: APIRouter,
    admit: Callable[[Request], Awaitable[None]],
    turn_away: Callable[[Exception], None],
) -> ASGIApp:
    """For the POST routes of `api`. Each takes a request and returns a response.

    `turn_away` hears of each error that comes in place of a response.
    """
    endpoints = {
        ("POST", route.path): route.endpoint
        for route in api.routes
        if isinstance(route, APIRoute) and route.methods == {"POST"}
    }

    async def shortcut(scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = endpoints.get((scope.get("method", ""), scope["path"]))
        if endpoint is None:
            await app(scope, receive, send)
            return
        http, response = Request(scope, receive), None
        try:
            await admit(http)
            response = await endpoint(http)
            await response(scope, receive, send)
        except Exception as error:  # a stream that has begun sends its own
            if response is None:
                turn_away(error)
            await error_response(error)(scope, receive, send)

    return shortcut
