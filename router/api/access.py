"""Who may call which routes."""

import hmac
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.requests import Request

from baton.core.addresses import is_loopback
from baton.core.errors import RequestError
from baton.core.settings import RouterSettings


class Access:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings

    async def client(self, request: Request) -> None:
        if self._settings.api_key:
            _require_bearer(request, self._settings.api_key, "the API key")

    async def operator(self, request: Request) -> None:
        if self._settings.admin_key:
            _require_bearer(request, self._settings.admin_key, "the admin key")
        elif self._settings.api_key or not is_loopback(self._settings.host):
            raise RequestError(
                "operator routes need --admin-key on a router that has an API key or listens "
                "beyond loopback",
                status=HTTPStatus.FORBIDDEN,
            )
        elif _is_from_elsewhere(request):
            raise RequestError(
                "operator routes refuse other sites and host names unless --admin-key is set",
                status=HTTPStatus.FORBIDDEN,
            )


def _require_bearer(request: Request, key: str, name: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Starlette reads a header's bytes as Latin-1.
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), key.encode()):
        raise RequestError(f"send {name} as a bearer token", status=HTTPStatus.UNAUTHORIZED)


def _is_from_elsewhere(request: Request) -> bool:
    """A page on another site, or one whose name has been pointed at this machine."""
    host = request.headers.get("host", "")
    try:
        return (
            not is_loopback(urlsplit(f"//{host}").hostname or "")
            or request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
            or urlsplit(request.headers.get("origin", f"//{host}")).netloc != host
        )
    except ValueError:
        return True
