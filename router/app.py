"""Puts the routes together."""

from http import HTTPStatus

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from baton.core.errors import RequestError
from baton.core.settings import RouterSettings
from router.api import openai, operator, probes
from router.api.access import Access
from router.api.requests import ServedModel
from router.api.responses import error_response, with_server_send
from router.cluster import Cluster
from router.generation import Generator
from router.metrics import Metrics


def create_app(settings: RouterSettings, model: ServedModel, cluster: Cluster) -> ASGIApp:
    metrics = Metrics(cluster)
    generator = Generator(cluster, metrics)
    access = Access(settings)

    app = FastAPI(title="Baton", openapi_url=None)
    app.include_router(probes.routes(cluster, metrics))
    app.include_router(
        openai.routes(model, cluster, generator), dependencies=[Depends(access.client)]
    )
    app.include_router(
        operator.routes(model.name, cluster, generator), dependencies=[Depends(access.operator)]
    )
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _in_openai_shape)
    return with_server_send(app)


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
