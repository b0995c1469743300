"""Puts the routes together."""

from fastapi import Depends, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from baton.core.errors import RequestError
from baton.core.settings import RouterSettings, TelemetrySettings, as_list
from router.api import console, drains, openai, operator, probes, recent, rollouts, tokens
from router.api.access import Access
from router.api.intake import Intake
from router.api.openapi import DescribedApp
from router.api.responses import error_response
from router.api.served_model import ServedModel
from router.api.shortcut import with_shortcut
from router.cluster import Cluster
from router.control import Control
from router.generation import Generator
from router.metrics import Metrics
from router.observer import Observer
from router.request_log import RequestLog
from router.roles.mover import Mover
from router.siblings import Siblings


def create_app(
    settings: RouterSettings,
    model: ServedModel,
    cluster: Cluster,
    siblings: Siblings,
    control: Control,
    mover: Mover,
    telemetry: TelemetrySettings,
    spans: Observer | None,
) -> ASGIApp:
    metrics = Metrics(cluster, mover, model.name, telemetry.metrics_style)
    log = RequestLog(model.tokenizer if telemetry.log_prompts else None)
    observers = metrics, spans, log if telemetry.logs_requests else None
    generator = Generator(cluster, [observer for observer in observers if observer])
    access, intake = Access(settings), Intake(model)

    app = DescribedApp(title="Baton", redoc_url=None)
    app.state.intake = intake  # for the bodies of the operators' routes
    for_clients = [Depends(access.client)]
    v1 = openai.routes(model, cluster, generator, intake)
    app.include_router(v1, dependencies=for_clients)
    app.include_router(tokens.routes(cluster, intake), dependencies=for_clients)
    app.include_router(probes.routes(model, cluster, generator, metrics))
    app.include_router(console.routes())
    for_operators = [Depends(access.operator)]
    app.include_router(
        operator.routes(model.name, cluster, generator, siblings, mover), dependencies=for_operators
    )
    app.include_router(
        drains.routes(cluster, mover, settings.grace_period), dependencies=for_operators
    )
    app.include_router(recent.routes(metrics.activity, generator), dependencies=for_operators)
    app.include_router(rollouts.routes(cluster, control), dependencies=for_operators)
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _in_openai_shape)
    quick = with_shortcut(app, v1, access.client, generator.turn_away)
    return _open_to(settings.allowed_origins, quick)


def _open_to(origins: str | None, app: ASGIApp) -> ASGIApp:
    if not (allowed := as_list(origins)):
        return app
    return CORSMiddleware(app, allowed, allow_methods=("GET", "POST"), allow_headers=("*",))


async def _in_openai_shape(_: Request, error: Exception) -> Response:
    return error_response(error)
