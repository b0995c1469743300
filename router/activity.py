"""The last minutes of this router's work, in samples that are read off the requests' records."""

import math
import secrets
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from router.job import JobState, Record

INTERVAL_S = 2.0
KEPT_SAMPLES = 300
WINDOW_INTERVALS = 5  # a sample sums up this many, since one holds too few requests for a p99


class Route(NamedTuple):
    prefill_node: str
    decode_node: str
    transport: str


class Sample(NamedTuple):
    number: int
    time_s: float  # Unix time
    queued: int
    requests_per_s: float
    failures_per_s: float
    output_tokens_per_s: float
    first_token_p50_ms: float | None
    first_token_p99_ms: float | None
    per_token_p50_ms: float | None
    per_token_p99_ms: float | None


@dataclass
class _Interval:
    start_s: float
    requests: int = 0
    failures: int = 0
    output_tokens: int = 0
    first_token_s: list[float] = field(default_factory=list)
    per_token_s: list[float] = field(default_factory=list)
    sent_bytes: Counter[Route] = field(default_factory=Counter)

    def add_starts(self, record: Record) -> None:
        if record.first_token_s is not None and record.first_token_s > self.start_s:
            self.first_token_s.append(record.first_token_s - record.arrived_s)
        for attempt in record.attempts:
            is_new = attempt.first_token_s is not None and attempt.first_token_s > self.start_s
            if is_new and attempt.transfer and attempt.prefill_node:
                route = Route(attempt.prefill_node, attempt.decode_node, attempt.transfer.transport)
                self.sent_bytes[route] += attempt.transfer.sent_bytes


class Activity:
    """It is kept whether or not anyone looks, so that a console opens on what has just happened."""

    def __init__(self, now_s: float) -> None:
        self.id = secrets.token_hex(8)  # samples' numbers mean nothing to another router
        self.samples: deque[Sample] = deque(maxlen=KEPT_SAMPLES)
        self.bytes_per_s: dict[Route, float] = {}  # as of the last sample
        self._open = _Interval(now_s)
        self._window: deque[_Interval] = deque(maxlen=WINDOW_INTERVALS)

    def is_due(self, now_s: float) -> bool:
        return now_s - self._open.start_s >= INTERVAL_S

    def count_ended(self, record: Record) -> None:
        interval = self._open
        interval.add_starts(record)
        interval.requests += 1
        interval.failures += record.state is JobState.FAILED
        interval.output_tokens += record.completion_tokens
        if (per_token_s := record.per_token_s) is not None:
            interval.per_token_s.append(per_token_s)

    def sample(self, now_s: float, live: Iterable[Record], queued: int) -> None:
        closed, self._open = self._open, _Interval(now_s)
        for record in live:
            closed.add_starts(record)
            closed.output_tokens += record.completion_tokens
            self._open.output_tokens -= record.completion_tokens  # or they would count again
        window = self._window
        window.append(closed)
        span_s = now_s - window[0].start_s
        sent_bytes: Counter[Route] = Counter()
        for interval in window:
            sent_bytes.update(interval.sent_bytes)
        self.bytes_per_s = {route: size / span_s for route, size in sent_bytes.items()}
        sample = Sample(
            self.samples[-1].number + 1 if self.samples else 1,
            time.time(),
            queued,
            sum(interval.requests for interval in window) / span_s,
            sum(interval.failures for interval in window) / span_s,
            sum(interval.output_tokens for interval in window) / span_s,
            *_p50_and_p99_ms(interval.first_token_s for interval in window),
            *_p50_and_p99_ms(interval.per_token_s for interval in window),
        )
        self.samples.append(sample)


def _p50_and_p99_ms(batches_s: Iterable[list[float]]) -> tuple[float | None, float | None]:
    values_s = sorted(value for batch in batches_s for value in batch)
    if not values_s:
        return None, None
    p50_s, p99_s = (values_s[math.ceil(share * len(values_s)) - 1] for share in (0.5, 0.99))
    return 1e3 * p50_s, 1e3 * p99_s
