"""Keeps the last minutes of this router's metrics, so that the console needs no Prometheus."""

import secrets
import time
from collections import Counter, deque
from copy import deepcopy
from typing import NamedTuple, Self

from baton.telemetry.metrics import Histogram
from baton.telemetry.request_metrics import RequestOutcome, RequestTotals
from router.dispatch.token_stats import TransferRoute

INTERVAL_S = 2.0
MAX_SAMPLES = 300
WINDOW_INTERVALS = 5  # a sample covers this many, since one has too few requests for a p99


class MetricsSample(NamedTuple):
    """One point of the console's charts, as /activity returns it."""

    number: int
    time_s: float  # Unix time
    queued: int
    requests_per_s: float
    failures_per_s: float  # failed or rejected
    output_tokens_per_s: float
    first_token_mean_ms: float | None
    first_token_p99_ms: float | None
    per_token_mean_ms: float | None
    per_token_p99_ms: float | None


class _Snapshot(NamedTuple):
    at_s: float
    requests: int
    failures: int
    output_tokens: int
    first_token: Histogram
    between_tokens: Histogram
    sent_bytes: Counter[TransferRoute]  # from here to the next snapshot

    @classmethod
    def of(cls, now_s: float, totals: RequestTotals) -> Self:
        return cls(
            now_s,
            sum(totals.outcomes.values()),
            totals.outcomes[RequestOutcome.FAILED] + totals.outcomes[RequestOutcome.REJECTED],
            totals.generated_tokens,
            deepcopy(totals.first_token),
            deepcopy(totals.inter_token_latency),
            Counter(),
        )


class MetricsHistory:
    """Turns snapshots of the counters into rates and latencies over a sliding window.

    It runs even with no console open, so that a console can show what has just happened.
    """

    def __init__(self, now_s: float, totals: RequestTotals) -> None:
        self.id = secrets.token_hex(8)  # sample numbers are valid only with this id
        self.samples: deque[MetricsSample] = deque(maxlen=MAX_SAMPLES)
        self.bytes_per_s: dict[TransferRoute, float] = {}  # as of the last sample
        self._window = deque([_Snapshot.of(now_s, totals)], maxlen=WINDOW_INTERVALS)

    def count_sent(self, route: TransferRoute, size_bytes: int) -> None:
        self._window[-1].sent_bytes[route] += size_bytes

    def sample(self, now_s: float, totals: RequestTotals, queued: int) -> None:
        then, now = self._window[0], _Snapshot.of(now_s, totals)
        span_s = now_s - then.at_s
        sent_bytes = sum(
            (snapshot.sent_bytes for snapshot in self._window), Counter[TransferRoute]()
        )
        self.bytes_per_s = {route: size / span_s for route, size in sent_bytes.items()}
        self._window.append(now)
        sample = MetricsSample(
            self.samples[-1].number + 1 if self.samples else 1,
            time.time(),
            queued,
            (now.requests - then.requests) / span_s,
            (now.failures - then.failures) / span_s,
            (now.output_tokens - then.output_tokens) / span_s,
            *_mean_and_p99_ms(now.first_token.since(then.first_token)),
            *_mean_and_p99_ms(now.between_tokens.since(then.between_tokens)),
        )
        self.samples.append(sample)


def _mean_and_p99_ms(seconds: Histogram) -> tuple[float | None, float | None]:
    mean_s, p99_s = seconds.mean(), seconds.quantile(0.99)
    return mean_s and 1e3 * mean_s, p99_s and 1e3 * p99_s
