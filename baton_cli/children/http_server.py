"""The HTTP server of the router, of a node's probes, and of the app that benchmarks compare."""

import asyncio
import gc
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

log = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that we never close one that is about to be used.
KEEP_ALIVE_S = 75
_FLUSH_S = 5  # for the last bytes of finished answers


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=_FLUSH_S,
        )
        config.load()
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the process's business

    async def serve_on(self, socket_descriptor: int) -> None:
        gc.freeze()  # or every full collection would stop all streams to walk through the libraries
        try:
            await self.serve([socket.socket(fileno=socket_descriptor)])
        finally:
            logging.getLogger("uvicorn.error").disabled = True  # a traceback for each cut stream

    async def finish_requests(self, timeout_s: float) -> bool:
        """Waits for those under way now, and goes on listening. True if all have ended."""
        self._stop_keeping_alive()
        if under_way := set(self.server_state.tasks):
            log.info("finishing %d requests, for up to %g s", len(under_way), timeout_s)
            _, under_way = await asyncio.wait(under_way, timeout=timeout_s)
        if under_way:
            log.warning("cutting %d requests short: --shutdown-timeout has passed", len(under_way))
        return not under_way

    def _stop_keeping_alive(self) -> None:
        """A load balancer moves only new connections, so a kept one would get a 503 each time."""
        closing = b"connection", b"close"
        self.config.encoded_headers.append(closing)  # uvicorn copies these every second
        self.server_state.default_headers = [*self.server_state.default_headers, closing]
        for connection in list(self.server_state.connections):
            connection.shutdown()  # at once if it is idle, and else after its answer


async def serve_http(app: ASGIApp, socket_descriptor: int) -> None:
    await HttpServer(app).serve_on(socket_descriptor)
