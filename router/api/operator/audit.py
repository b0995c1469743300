"""Logs what operators do to the cluster, and who asked."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import Request

from baton.core.addresses import with_port
from baton.core.errors import RequestError
from baton.telemetry import logs

log = logging.getLogger(__name__)

_MAX_TEXT_CHARS = 300


@contextmanager
def audited(http: Request, action: str, **details: str | float | None) -> Iterator[None]:
    """Writes one line when the block ends, with the caller and the outcome.

    The caller's text goes only in fields, which both log formats escape.
    """
    started_s, error = time.monotonic(), None
    try:
        yield
    except BaseException as failure:
        error = str(failure) if isinstance(failure, RequestError) else type(failure).__name__
        raise
    finally:
        values = {
            "caller": _caller(http),
            "user_agent": http.headers.get("user-agent"),
            **details,
            "took_s": round(time.monotonic() - started_s, 3),
            "error": error,
        }
        fields = logs.fields(**{name: _shortened(value) for name, value in values.items()})
        if error is None:
            log.info("an operator asked for %s", action, extra=fields)
        else:
            log.warning("an operator asked for %s, which failed", action, extra=fields)


def _caller(http: Request) -> str | None:
    """Returns the caller's address. Behind a trusted proxy, it comes from X-Forwarded-For."""
    if not (client := http.client):
        return None
    return with_port(client.host, client.port) if client.port else client.host


def _shortened(value: str | float | None) -> str | float | None:
    return value[:_MAX_TEXT_CHARS] if isinstance(value, str) else value
