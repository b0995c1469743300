"""The HTTP server of the router, and of the bare app that the router is measured against."""

import gc
import socket

import uvicorn
from starlette.types import ASGIApp

# Longer than clients keep an idle connection, so that we never close one that is about to be used.
KEEP_ALIVE_S = 75


async def serve_http(app: ASGIApp, socket_descriptor: int) -> None:
    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", timeout_keep_alive=KEEP_ALIVE_S
    )
    config.load()
    gc.freeze()  # or every full collection would stop all streams to walk through the libraries
    await uvicorn.Server(config).serve([socket.socket(fileno=socket_descriptor)])
