"""The seam at which metrics, traces and the log of requests hear of each request."""

import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple, Self

from starlette.requests import ClientDisconnect, Request

from baton.core.errors import RequestError
from baton.telemetry.request_metrics import RequestOutcome
from router.dispatch.sequence import RequestState
from router.requests.stream import RequestStream


class HttpCall(NamedTuple):
    """The HTTP call that brought a request."""

    method: str
    path: str
    headers: Sequence[tuple[bytes, bytes]]
    received_s: float  # on a `Record`'s clock

    @classmethod
    def of(cls, http: Request) -> Self:
        scope = http.scope
        return cls(scope["method"], scope["path"], scope["headers"], time.monotonic())


class RequestObserver:
    def queued(self, answer: RequestStream, call: HttpCall) -> None:
        """Just before its sequences join the queue."""

    def started(self, answer: RequestStream) -> None:
        """The first token has come."""

    def ended(self, answer: RequestStream) -> None:
        """Its record is complete, but for what its last attempts have yet to say."""

    def turned_away(self, error: Exception) -> None:
        """Of a request that never joined the queue."""


def outcome_of(answer: RequestStream) -> RequestOutcome:
    if answer.record.state is RequestState.FAILED:
        return outcome_of_error(answer.error)
    return RequestOutcome(answer.record.state)


def outcome_of_error(error: Exception | None) -> RequestOutcome:
    if isinstance(error, ClientDisconnect):
        return RequestOutcome.ABORTED
    status = error.status if isinstance(error, RequestError) else HTTPStatus.INTERNAL_SERVER_ERROR
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        return RequestOutcome.REJECTED
    return (
        RequestOutcome.INVALID
        if status < HTTPStatus.INTERNAL_SERVER_ERROR
        else RequestOutcome.FAILED
    )


class PhaseTimes(NamedTuple):
    """How long a request has spent on what. None is a phase that it has not finished."""

    queue_s: float
    prefill_s: float | None
    decode_s: float | None

    @classmethod
    def of(cls, answer: RequestStream) -> Self:
        """Of one that has started or ended. Failed attempts are part of the phase they fell in."""
        record = answer.record
        first_token_s, ended_s = record.first_token_s, record.ended_s
        placed_s = record.attempts[0].placed_s if record.attempts else ended_s or record.arrived_s
        return cls(
            placed_s - record.arrived_s,
            first_token_s and first_token_s - placed_s,
            first_token_s and ended_s and ended_s - first_token_s,
        )
