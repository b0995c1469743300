"""Starts each request on the cluster, and keeps its record."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from http import HTTPStatus

from baton.core.errors import RequestError
from baton.core.messages import Dismiss
from router.activity import Activity
from router.answer import Answer, Submission
from router.cluster import Cluster
from router.job import Job, Record
from router.metrics import Metrics

RECENT_RECORDS = 4096


class Generator:
    """The `Owner` of every answer."""

    def __init__(self, cluster: Cluster, metrics: Metrics) -> None:
        self._cluster = cluster
        self._metrics = metrics
        self._live: dict[str, Answer] = {}
        self._recent: OrderedDict[str, Record] = OrderedDict()
        self.activity = Activity(time.monotonic())
        cluster.when_dismissed = self._dismiss
        cluster.when_ticked = self._sample

    def record(self, request_id: str) -> Record | None:
        answer = self._live.get(request_id)
        return answer.counted() if answer else self._recent.get(request_id)

    def records(self) -> Iterator[Record]:
        """All that `record` can find, roughly the newest first. It counts no tokens."""
        yield from (answer.record for answer in reversed(self._live.values()))
        yield from (each for each in reversed(self._recent.values()) if each.id not in self._live)

    def generate(self, submission: Submission) -> Answer:
        """The caller must close the answer."""
        if submission.id in self._live:
            raise RequestError(
                f"a request with the id {submission.id!r} is still running",
                param="request_id",
                status=HTTPStatus.CONFLICT,
            )
        self._cluster.check_room(len(submission.requests))
        answer = Answer(submission, self, self._cluster.regime)
        self._live[submission.id] = answer
        answer.record.arrived_s = time.monotonic()
        self._cluster.uploads.hold(answer.files)
        for job in answer.leaders:
            self._cluster.submit(job)
        return answer

    def started(self, answer: Answer) -> None:
        record = answer.record
        record.first_token_s = time.monotonic()
        self._metrics.time_to_first_token.observe(record.first_token_s - record.arrived_s)

    def withdraw(self, job: Job) -> None:
        self._cluster.withdraw(job)

    def ended(self, answer: Answer) -> None:
        record = answer.record
        record.ended_s = time.monotonic()
        self._metrics.count(record, answer.completion_tokens)
        self.activity.count_ended(record)
        self._cluster.uploads.release(answer.files)
        del self._live[record.id]
        self._recent[record.id] = record
        self._recent.move_to_end(record.id)  # a client may use an id again
        if len(self._recent) > RECENT_RECORDS:
            self._recent.popitem(last=False)

    def _sample(self) -> None:
        if self.activity.is_due(now_s := time.monotonic()):
            live = (answer.counted() for answer in self._live.values())
            self.activity.sample(now_s, live, self._cluster.queued)

    def _dismiss(self, order: Dismiss) -> None:
        named = set(order.request_ids)
        for answer in self._live.values():
            record = answer.record
            if (record.id in named or not named) and (record.attempts or not order.only_begun):
                answer.abort()
