"""Starts each request on the cluster, and keeps its record."""

import time
from collections import OrderedDict

from baton.core.request import Request
from router.answer import Answer
from router.cluster import Cluster
from router.job import Job, JobState, Record
from router.metrics import Metrics
from router.text import Detokenizer, StopStrings

RECENT_RECORDS = 4096


class Generator:
    def __init__(self, cluster: Cluster, metrics: Metrics) -> None:
        self._cluster = cluster
        self._metrics = metrics
        self._live: dict[str, Record] = {}
        self._recent: OrderedDict[str, Record] = OrderedDict()

    def record(self, request_id: str) -> Record | None:
        return self._live.get(request_id) or self._recent.get(request_id)

    def generate(
        self, request_id: str, request: Request, detokenizer: Detokenizer, stops: StopStrings
    ) -> Answer:
        """The caller must close the answer."""
        queued_s = time.monotonic()

        def started() -> None:
            self._metrics.time_to_first_token.observe(time.monotonic() - queued_s)

        record = self._live[request_id] = Record(request_id, request.prompt_len)
        answer = Answer(request, record, detokenizer, stops, started, self._end)
        self._cluster.submit(answer.job)
        return answer

    def _end(self, job: Job, state: JobState, completion_tokens: int) -> None:
        self._cluster.withdraw(job)
        job.record.state = state
        self._metrics.count(job.record, completion_tokens)
        self._recent[job.record.id] = self._live.pop(job.record.id)
        if len(self._recent) > RECENT_RECORDS:
            self._recent.popitem(last=False)
