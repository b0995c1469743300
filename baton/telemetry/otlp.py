"""Works out where spans go, if anywhere. It does not import OpenTelemetry."""

from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from baton.core.errors import BatonError

_GRPC, _HTTP = "grpc", "http/protobuf"
_HTTP_PORT = 4318


@dataclass(frozen=True)
class Destination:
    url: str
    is_grpc: bool


def destination(flag: str | None, environment: Mapping[str, str]) -> Destination | None:
    """The flag takes the place of OTEL_EXPORTER_OTLP_TRACES_ENDPOINT."""

    def variable(name: str) -> str:
        return environment.get(f"OTEL_{name}", "").strip()

    if variable("SDK_DISABLED").lower() == "true" or variable("TRACES_EXPORTER") == "none":
        return None
    exact = flag or variable("EXPORTER_OTLP_TRACES_ENDPOINT")
    if not (url := exact or variable("EXPORTER_OTLP_ENDPOINT")):
        return None
    protocol = variable("EXPORTER_OTLP_TRACES_PROTOCOL") or variable("EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", _GRPC, _HTTP):
        raise BatonError(f"cannot send traces by {protocol!r}; choose {_GRPC} or {_HTTP}")
    if not flag and "://" not in url and protocol != _HTTP:  # the variables allow HOST:PORT
        return Destination(url, is_grpc=True)
    try:
        parts = urlsplit(url)
        has_path, port = bool(parts.path.strip("/")), parts.port
        is_grpc = protocol == _GRPC if protocol else not (has_path or port == _HTTP_PORT)
        if not parts.hostname or parts.scheme not in ("http", "https", is_grpc and _GRPC):
            raise ValueError(url)
    except ValueError:
        raise BatonError(
            f"cannot send traces to {url!r}; give a URL such as http://HOST:4317 for gRPC, "
            f"or http://HOST:{_HTTP_PORT}/v1/traces for HTTP"
        ) from None
    if is_grpc or (exact and has_path):
        return Destination(url, is_grpc)
    return Destination(f"{url.rstrip('/')}/v1/traces", is_grpc)
