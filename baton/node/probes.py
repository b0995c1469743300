"""The HTTP routes on a node's `--metrics-port`: health probes and metrics."""

from collections.abc import Callable
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton.node.health import HealthState
from baton.node.metrics import NodeMetrics


def create_app(health: HealthState, metrics: NodeMetrics) -> Starlette:
    def probe(path: str, is_ok: Callable[[], bool]) -> Route:
        async def answer(_: Request) -> Response:
            status = HTTPStatus.OK if is_ok() else HTTPStatus.SERVICE_UNAVAILABLE
            return JSONResponse({"state": health.state}, status)

        return Route(path, answer)

    async def scrape(_: Request) -> Response:
        return Response(metrics.render(health), media_type=CONTENT_TYPE_LATEST)

    return Starlette(
        routes=[
            probe("/ping", lambda: True),
            probe("/ready", lambda: health.is_ready),
            probe("/health", lambda: health.is_healthy),
            Route("/metrics", scrape),
        ]
    )
