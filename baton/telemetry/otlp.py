"""Decides whether and how spans are exported. OpenTelemetry is imported only if they are."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from baton.core.errors import BatonError
from baton.core.settings import TelemetrySettings

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_GRPC, _HTTP = "grpc", "http/protobuf"
_HTTP_PORT = 4318


@dataclass(frozen=True)
class Collector:
    """The OTLP collector that receives a process's spans."""

    url: str | None  # None if the exporter reads it from the OTEL_* variables
    is_grpc: bool


@contextmanager
def open_tracer(
    settings: TelemetrySettings, service: str, instance: str
) -> Iterator["Tracer | None"]:
    """Yields a tracer that exports its spans, or None if tracing is off."""
    if collector := check_tracing(settings):
        from baton.telemetry.tracing import exporting

        with exporting(collector.url, collector.is_grpc, service, instance) as tracer:
            yield tracer
    else:
        yield None


def check_tracing(settings: TelemetrySettings) -> Collector | None:
    """Returns the collector if tracing is on. Raises if spans could not be sent to it."""
    collector = find_collector(settings.otlp_traces_endpoint, os.environ)
    if collector and not _is_installed("grpc" if collector.is_grpc else "http"):
        raise BatonError(
            "sending traces needs the tracing extra; run pip install 'baton-serve[tracing]', or "
            "leave out --otlp-traces-endpoint and set OTEL_SDK_DISABLED=true"
        )
    return collector


def find_collector(flag: str | None, environment: Mapping[str, str]) -> Collector | None:
    """Chooses the protocol, which the SDK leaves to its caller, and checks the flag's URL."""

    def exporter_variable(name: str) -> str:
        names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
        return next(filter(None, (environment.get(each, "").strip() for each in names)), "")

    url, protocol = flag or exporter_variable("ENDPOINT"), exporter_variable("PROTOCOL")
    is_disabled = environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not url or is_disabled or environment.get("OTEL_TRACES_EXPORTER", "").strip() == "none":
        return None
    if protocol not in ("", _GRPC, _HTTP):
        raise BatonError(f"cannot send traces by {protocol!r}; choose {_GRPC} or {_HTTP}")
    try:
        parts = urlsplit(url)
        has_path, port = bool(parts.netloc and parts.path.strip("/")), parts.port
        is_grpc = protocol == _GRPC if protocol else not (has_path or port == _HTTP_PORT)
        if not flag:
            return Collector(None, is_grpc)
        if not parts.hostname or parts.scheme not in ("http", "https", is_grpc and _GRPC):
            raise ValueError(url)
    except ValueError:
        raise BatonError(
            f"cannot send traces to {url!r}; give a URL such as http://HOST:4317 for gRPC, "
            f"or http://HOST:{_HTTP_PORT}/v1/traces for HTTP"
        ) from None
    return Collector(url if is_grpc or has_path else f"{url.rstrip('/')}/v1/traces", is_grpc)


def _is_installed(exporter: str) -> bool:
    try:
        return find_spec(f"opentelemetry.exporter.otlp.proto.{exporter}") is not None
    except ModuleNotFoundError:  # one of its parent packages is missing
        return False
