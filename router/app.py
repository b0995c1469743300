"""Puts the routes together."""

from http import HTTPStatus

from fastapi import Depends, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from baton.core.errors import RequestError
from baton.core.settings import RouterSettings, as_list
from router.api import openai, operator, probes, tokens
from router.api.access import Access
from router.api.intake import Intake
from router.api.openapi import DescribedApp
from router.api.responses import error_response, with_server_send
from router.api.served_model import ServedModel
from router.cluster import Cluster
from router.generation import Generator
from router.metrics import Metrics


def create_app(settings: RouterSettings, model: ServedModel, cluster: Cluster) -> ASGIApp:
    metrics = Metrics(cluster)
    generator = Generator(cluster, metrics)
    access, intake = Access(settings), Intake(model.attacher)

    app = DescribedApp(title="Baton", redoc_url=None)
    for_clients = [Depends(access.client)]
    app.include_router(openai.routes(model, cluster, generator, intake), dependencies=for_clients)
    app.include_router(tokens.routes(model, cluster, intake), dependencies=for_clients)
    app.include_router(probes.routes(model, cluster, generator, metrics))
    app.include_router(
        operator.routes(model.name, cluster, generator), dependencies=[Depends(access.operator)]
    )
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _in_openai_shape)
    return with_server_send(_open_to(settings.allowed_origins, app))


def _open_to(origins: str | None, app: ASGIApp) -> ASGIApp:
    if not (allowed := as_list(origins)):
        return app
    return CORSMiddleware(app, allowed, allow_methods=("GET", "POST"), allow_headers=("*",))


async def _in_openai_shape(_: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            refusal = error
        case HTTPException():
            refusal = RequestError(error.detail, status=HTTPStatus(error.status_code))
        case ClientDisconnect():
            refusal = RequestError("the body was cut short")
        case _:  # Starlette goes on to log it
            refusal = RequestError("internal error", status=HTTPStatus.INTERNAL_SERVER_ERROR)
    return error_response(refusal)
