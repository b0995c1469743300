"""Puts the routes together."""

from fastapi import Depends, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from baton.core.errors import RequestError
from baton.core.settings import RouterSettings, TelemetrySettings, parse_list
from router.api import console, health, tokens
from router.api.access import AccessControl
from router.api.handler import with_shortcut
from router.api.openai import routes
from router.api.openapi import DescribedApp
from router.api.operator import nodes, overview, requests, rollouts
from router.api.request_parser import RequestParser
from router.api.sending import error_response
from router.cluster.connection import ClusterConnection
from router.cluster.peer_routers import PeerRouters
from router.control.cluster_control import ClusterControl
from router.control.role_changer import RoleChanger
from router.inputs.processor import InputProcessor
from router.observers.base import RequestObserver
from router.observers.metrics import RouterMetrics
from router.observers.request_log import RequestLog
from router.requests.manager import RequestManager


def create_app(
    settings: RouterSettings,
    model: InputProcessor,
    cluster: ClusterConnection,
    siblings: PeerRouters,
    control: ClusterControl,
    mover: RoleChanger,
    telemetry: TelemetrySettings,
    spans: RequestObserver | None,
) -> ASGIApp:
    metrics = RouterMetrics(cluster, mover, model.name, telemetry.metrics_style)
    log = RequestLog(model.tokenizer if telemetry.log_prompts else None)
    observers = metrics, spans, log if telemetry.logs_requests else None
    generator = RequestManager(cluster, [observer for observer in observers if observer])
    access, intake = AccessControl(settings), RequestParser(model)

    app = DescribedApp(title="Baton", redoc_url=None)
    app.state.intake = intake  # for the bodies of the operators' routes
    for_clients = [Depends(access.client)]
    v1 = routes.routes(model, cluster, generator, intake)
    app.include_router(v1, dependencies=for_clients)
    app.include_router(tokens.routes(cluster, intake), dependencies=for_clients)
    app.include_router(health.routes(model, cluster, generator, metrics))
    app.include_router(console.routes())
    for_operators = [Depends(access.operator)]
    app.include_router(
        overview.routes(model.name, cluster, generator, siblings, mover), dependencies=for_operators
    )
    app.include_router(
        nodes.routes(cluster, mover, settings.grace_period), dependencies=for_operators
    )
    app.include_router(requests.routes(metrics.activity, generator), dependencies=for_operators)
    app.include_router(rollouts.routes(cluster, control), dependencies=for_operators)
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _in_openai_shape)
    quick = with_shortcut(app, v1, access.client, generator.turn_away)
    return _open_to(settings.allowed_origins, quick)


def _open_to(origins: str | None, app: ASGIApp) -> ASGIApp:
    if not (allowed := parse_list(origins)):
        return app
    return CORSMiddleware(app, allowed, allow_methods=("GET", "POST"), allow_headers=("*",))


async def _in_openai_shape(_: Request, error: Exception) -> Response:
    return error_response(error)
