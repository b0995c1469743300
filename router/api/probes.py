"""The routes that anyone may call: health and metrics."""

from http import HTTPStatus

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from router.cluster import Cluster
from router.metrics import Metrics


def routes(cluster: Cluster, metrics: Metrics) -> APIRouter:
    api = APIRouter()

    def verdict(is_well: bool) -> Response:
        status = HTTPStatus.OK if is_well else HTTPStatus.SERVICE_UNAVAILABLE
        return JSONResponse({"state": cluster.state}, status)

    @api.get("/ping")
    async def ping() -> Response:
        return verdict(True)

    @api.get("/ready")
    async def ready() -> Response:
        return verdict(cluster.started.is_set())

    @api.get("/health")
    async def health() -> Response:
        return verdict(cluster.state == "serving")

    @api.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return api
