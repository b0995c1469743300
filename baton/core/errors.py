"""The exceptions whose messages are written for a user or an operator to read."""

from http import HTTPStatus


class BatonError(Exception):
    """A problem that the operator can fix. It is shown as one line, without a traceback."""


class MediaError(Exception):
    """An image or a video cannot be fetched or decoded."""


class RequestError(Exception):
    """Fails one request with an HTTP status. `param` names the field at fault, if any."""

    def __init__(
        self, message: str, *, param: str | None = None, status: HTTPStatus = HTTPStatus.BAD_REQUEST
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
