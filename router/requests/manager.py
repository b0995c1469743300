"""Starts each request on the cluster, and keeps its record."""

import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from http import HTTPStatus

from baton.core.errors import RequestError
from baton.core.messages import AbortRequests
from router.cluster.connection import ClusterConnection
from router.dispatch.sequence import RequestRecord, RouterSequence
from router.observers.base import HttpCall, RequestObserver
from router.requests.stream import PreparedRequest, RequestStream

RECENT_RECORDS = 4096


class RequestManager:
    """The `Owner` of every answer."""

    def __init__(self, cluster: ClusterConnection, observers: Sequence[RequestObserver]) -> None:
        self._cluster = cluster
        self._observers = observers
        self._live: dict[str, RequestStream] = {}
        self._recent: OrderedDict[str, RequestRecord] = OrderedDict()
        cluster.when_dismissed = self._dismiss

    def record(self, request_id: str) -> RequestRecord | None:
        answer = self._live.get(request_id)
        return answer.counted() if answer else self._recent.get(request_id)

    def records(self) -> Iterator[RequestRecord]:
        """All that `record` can find, roughly the newest first. It counts no tokens."""
        yield from (answer.record for answer in reversed(self._live.values()))
        yield from (each for each in reversed(self._recent.values()) if each.id not in self._live)

    def generate(self, submission: PreparedRequest, call: HttpCall) -> RequestStream:
        """The caller must close the answer."""
        try:
            self._check(submission)
        except RequestError as error:
            self.turn_away(error)
            raise
        answer = RequestStream(
            submission, self, self._cluster.desired_state, self._cluster.checkpoint_id or ""
        )
        self._live[submission.id] = answer
        answer.record.arrived_s = time.monotonic()
        for observer in self._observers:
            observer.queued(answer, call)
        self._cluster.uploads.hold(answer.files)
        for sequence in answer.leaders:
            self._cluster.submit(sequence)
        return answer

    def turn_away(self, error: Exception) -> None:
        for observer in self._observers:
            observer.turned_away(error)

    def started(self, answer: RequestStream) -> None:
        answer.record.first_token_s = time.monotonic()
        for observer in self._observers:
            observer.started(answer)

    def withdraw(self, sequence: RouterSequence) -> None:
        self._cluster.withdraw(sequence)

    def ended(self, answer: RequestStream) -> None:
        record = answer.record
        record.ended_s = time.monotonic()
        self._cluster.uploads.release(answer.files)
        del self._live[record.id]
        self._recent[record.id] = record
        self._recent.move_to_end(record.id)  # a client may use an id again
        if len(self._recent) > RECENT_RECORDS:
            self._recent.popitem(last=False)
        for observer in self._observers:
            observer.ended(answer)

    def _check(self, submission: PreparedRequest) -> None:
        if submission.id in self._live:
            raise RequestError(
                f"a request with the id {submission.id!r} is still running",
                param="request_id",
                status=HTTPStatus.CONFLICT,
            )
        self._cluster.check_admission(len(submission.requests))

    def _dismiss(self, order: AbortRequests) -> None:
        named = set(order.request_ids)
        for answer in self._live.values():
            record = answer.record
            if (record.id in named or not named) and (record.attempts or not order.only_started):
                answer.abort()
