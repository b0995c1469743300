"""The last minutes of this router's metrics, as rates, for a console that has no Prometheus."""

import secrets
import time
from collections import Counter, deque
from copy import deepcopy
from typing import NamedTuple, Self

from baton.telemetry.metrics import Histogram
from baton.telemetry.request_metrics import RequestOutcome, RequestTotals
from router.dispatch.token_stats import TransferRoute

INTERVAL_S = 2.0
KEPT_SAMPLES = 300
WINDOW_INTERVALS = 5  # a sample sums up this many, since one holds too few requests for a p99


class MetricsSample(NamedTuple):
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


class _Reading(NamedTuple):
    at_s: float
    requests: int
    failures: int
    output_tokens: int
    first_token: Histogram
    between_tokens: Histogram
    sent_bytes: Counter[TransferRoute]  # from here to the next reading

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
    """It is kept whether or not anyone looks, so that a console opens on what has just happened."""

    def __init__(self, now_s: float, totals: RequestTotals) -> None:
        self.id = secrets.token_hex(8)  # samples' numbers mean nothing to another router
        self.samples: deque[MetricsSample] = deque(maxlen=KEPT_SAMPLES)
        self.bytes_per_s: dict[TransferRoute, float] = {}  # as of the last sample
        self._window = deque([_Reading.of(now_s, totals)], maxlen=WINDOW_INTERVALS)

    def is_due(self, now_s: float) -> bool:
        return now_s - self._window[-1].at_s >= INTERVAL_S

    def count_sent(self, route: TransferRoute, size_bytes: int) -> None:
        self._window[-1].sent_bytes[route] += size_bytes

    def sample(self, now_s: float, totals: RequestTotals, queued: int) -> None:
        then, now = self._window[0], _Reading.of(now_s, totals)
        span_s = now_s - then.at_s
        sent_bytes = sum((reading.sent_bytes for reading in self._window), Counter[TransferRoute]())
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
