"""The routes that anyone may call: health and metrics."""

import asyncio
from contextlib import closing
from http import HTTPStatus

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from baton.core.errors import RequestError
from router.cluster.connection import ClusterConnection
from router.inputs.processor import InputProcessor
from router.observers.base import HttpCall
from router.observers.metrics import RouterMetrics
from router.requests.manager import RequestManager

GENERATE_DEADLINE_S = 30.0


def routes(
    model: InputProcessor,
    cluster: ClusterConnection,
    generator: RequestManager,
    metrics: RouterMetrics,
) -> APIRouter:
    api = APIRouter()
    trial: asyncio.Task[bool] | None = None

    async def can_generate(call: HttpCall) -> bool:
        with closing(generator.generate(model.probe(), call)) as answer:
            try:
                await asyncio.wait_for(answer.whole(), GENERATE_DEADLINE_S)
            except (RequestError, TimeoutError):
                return False
            return True

    def verdict(is_well: bool) -> Response:
        status = HTTPStatus.OK if is_well else HTTPStatus.SERVICE_UNAVAILABLE
        return JSONResponse({"state": cluster.state}, status)

    @api.get("/ping")
    async def ping() -> Response:
        return verdict(True)

    @api.get("/ready")
    async def ready() -> Response:
        return verdict(cluster.state not in ("starting", "draining"))

    @api.get("/health")
    async def health() -> Response:
        return verdict(cluster.state == "serving")

    @api.get("/health_generate")
    async def health_generate(http: Request) -> Response:
        nonlocal trial
        if cluster.state != "serving":
            return verdict(False)
        if trial is None or trial.done():  # callers need no key, so they share one request
            trial = asyncio.create_task(can_generate(HttpCall.of(http)))
        return verdict(await asyncio.shield(trial))

    @api.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return api
