"""The routes on a node's `--metrics-port`."""

from collections.abc import Callable
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton.node.vitals import Vitals


def create_app(vitals: Vitals) -> Starlette:
    def probe(path: str, is_well: Callable[[], bool]) -> Route:
        async def answer(_: Request) -> Response:
            status = HTTPStatus.OK if is_well() else HTTPStatus.SERVICE_UNAVAILABLE
            return JSONResponse({"state": vitals.state}, status)

        return Route(path, answer)

    return Starlette(
        routes=[
            probe("/ping", lambda: True),
            probe("/ready", lambda: vitals.is_ready),
            probe("/health", lambda: vitals.is_healthy),
        ]
    )
