"""Wires up logs and traces. The settings reach every descendant through the environment."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pydantic import TypeAdapter
from pydantic_core import to_json

from baton.core.settings import TelemetrySettings
from baton.telemetry import logs, otlp

if TYPE_CHECKING:
    from baton.node.server import Interceptor
    from router.observers.base import RequestObserver

_VARIABLE = "BATON_INHERITED_TELEMETRY"


def adopt(settings: TelemetrySettings) -> None:
    """For this process and all that it starts. A bad endpoint ends the start here."""
    logs.configure("launcher", settings.log_format)
    _destination(settings)
    os.environ[_VARIABLE] = to_json(settings).decode()


def adopted() -> TelemetrySettings:
    return TypeAdapter(TelemetrySettings).validate_json(os.environ.get(_VARIABLE, "{}"))


def start_log(process_name: str) -> None:
    logs.configure(process_name, adopted().log_format)


@contextmanager
def node_spans(role: str, node_id: str) -> Iterator["Interceptor | None"]:
    if destination := _destination(adopted()):
        from baton.node.tracing import NodeTracer
        from baton.telemetry.tracing import exporting

        with exporting(destination, f"baton-{role}", node_id) as tracer:
            yield NodeTracer(tracer)
    else:
        yield None


@contextmanager
def router_spans(model: str) -> Iterator["RequestObserver | None"]:
    if destination := _destination(adopted()):
        from baton.telemetry.tracing import exporting
        from router.observers.tracing import RequestTracer

        instance = f"{socket.gethostname()}-{os.getpid()}"
        with exporting(destination, "baton-router", instance) as tracer:
            yield RequestTracer(tracer, model)
    else:
        yield None


def _destination(settings: TelemetrySettings) -> otlp.Destination | None:
    return otlp.destination(settings.otlp_traces_endpoint, os.environ)
