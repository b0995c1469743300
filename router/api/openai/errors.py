"""OpenAI's shape for errors."""

from baton.core.errors import RequestError
from router.api.errors import shortened
from router.api.json_encoding import encode


def encode_error(error: RequestError) -> bytes:
    fields = {
        "message": shortened(str(error)),
        "type": "server_error" if error.status >= 500 else "invalid_request_error",
        "param": error.param and shortened(error.param),
        "code": error.status.name.lower(),
    }
    return encode({"error": fields})
