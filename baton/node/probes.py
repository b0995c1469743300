"""The routes on a node's `--metrics-port`."""

from collections.abc import Callable
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton.node.metrics import NodeMetrics
from baton.node.vitals import Vitals


def create_app(vitals: Vitals, metrics: NodeMetrics) -> Starlette:
    def probe(path: str, is_well: Callable[[], bool]) -> Route:
        async def answer(_: Request) -> Response:
            status = HTTPStatus.OK if is_well() else HTTPStatus.SERVICE_UNAVAILABLE
            return JSONResponse({"state": vitals.state}, status)

        return Route(path, answer)

    async def scrape(_: Request) -> Response:
        return Response(metrics.render(vitals), media_type=CONTENT_TYPE_LATEST)

    return Starlette(
        routes=[
            probe("/ping", lambda: True),
            probe("/ready", lambda: vitals.is_ready),
            probe("/health", lambda: vitals.is_healthy),
            Route("/metrics", scrape),
        ]
    )
