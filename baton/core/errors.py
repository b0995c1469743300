"""The errors whose text is written for a person to read."""

from http import HTTPStatus


class BatonError(Exception):
    """Something the operator can put right. Shown as one line, without a traceback."""


class MediaError(Exception):
    """What is wrong with an image or a video, or with the link to it."""


class RequestError(Exception):
    """Ends one request, with an HTTP status and the field at fault if there is one."""

    def __init__(
        self, message: str, *, param: str | None = None, status: HTTPStatus = HTTPStatus.BAD_REQUEST
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
