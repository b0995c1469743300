"""JSON calls to a router."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from baton.core.errors import BatonError


class ClusterError(BatonError):
    """What the router answered. With no answer at all, `status` is None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Caller:
    url: str
    key: str | None = field(repr=False)
    timeout_s: float

    def __call__(self, path: str, body: Mapping[str, object] | None = None) -> Any:
        """With no body it is a GET. Any thread may call."""
        parts = urlsplit(self.url)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        connection = kind(parts.netloc, timeout=self.timeout_s)
        headers = {"content-type": "application/json"}
        if self.key:
            headers["authorization"] = f"Bearer {self.key}"
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            connection.request(method, parts.path.rstrip("/") + path, data, headers)
            response = connection.getresponse()
            answer = response.read()
        except (OSError, HTTPException) as error:
            raise ClusterError(f"no answer from {self.url}: {error}") from error
        finally:
            connection.close()
        if response.status != 200:
            raise ClusterError(_message(answer), response.status)
        return json.loads(answer)


def _message(answer: bytes) -> str:
    try:
        return str(json.loads(answer)["error"]["message"])
    except (ValueError, LookupError, TypeError):  # from a proxy
        return answer.decode(errors="replace")
