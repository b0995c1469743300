"""Anthropic's shape for errors."""

from http import HTTPStatus

from baton.core.errors import ContextLengthError, RequestError
from router.api.errors import shortened
from router.api.json_encoding import encode

_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
    HTTPStatus.GATEWAY_TIMEOUT: "timeout_error",
}


def encode_error(error: RequestError) -> bytes:
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    fields = {"type": _TYPES.get(error.status, default_type), "message": shortened(_message(error))}
    return encode({"type": "error", "error": fields})


def _message(error: RequestError) -> str:
    """Returns the error's text. It names the field, since this shape has no `param`."""
    if isinstance(error, ContextLengthError):  # clients look for these words, and read the numbers
        tokens, limit, max_tokens, _ = error.overflow
        if max_tokens is None:
            return f"prompt is too long: {tokens} tokens > {limit - 1} maximum ({error})"
        sizes = f"{tokens} + {max_tokens} > {limit}"
        return f"input length and `max_tokens` exceed context limit: {sizes}, {error}"
    if error.status is HTTPStatus.UNAUTHORIZED:
        return "send the API key in x-api-key, or as a bearer token"
    if error.param and error.param not in str(error):
        return f"{error.param}: {error}"
    return str(error)
