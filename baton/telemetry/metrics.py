"""Renders plain counts in Prometheus's format at each scrape, so that counting costs little."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import accumulate
from typing import Self

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector


def _decades(steps: Sequence[float], powers: range) -> tuple[float, ...]:
    """Returns each step times each power of ten."""
    return tuple(float(f"{step}e{power}") for power in powers for step in steps)


SECONDS_BUCKETS = (*_decades((1, 2, 3, 5, 7.5), range(-3, 2)), 100, 200, 500, 1000)
SHORT_SECONDS_BUCKETS = _decades((1, 2, 5), range(-5, 1))
TOKEN_BUCKETS = _decades((1, 2, 5), range(6))


class Histogram:
    """Counts values in buckets.

    prometheus-client's histogram takes a lock for each value, and cannot add many at once.
    """

    def __init__(self, bounds: Sequence[float] = SECONDS_BUCKETS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times

    def since(self, earlier: "Histogram") -> "Histogram":
        """Returns the values that were observed after `earlier` was copied from this one."""
        later = Histogram(self.bounds)
        later.counts = [now - then for now, then in zip(self.counts, earlier.counts, strict=True)]
        later.total = self.total - earlier.total
        return later

    def mean(self) -> float | None:
        return self.total / count if (count := sum(self.counts)) else None

    def quantile(self, share: float) -> float | None:
        """Estimates a quantile as Prometheus does, by linear interpolation within a bucket."""
        cumulative = list(accumulate(self.counts))
        if not cumulative[-1]:
            return None
        bucket = bisect_left(cumulative, rank := share * cumulative[-1])
        if bucket == len(self.bounds):
            return self.bounds[-1]
        low, high = self.bounds[bucket - 1] if bucket else 0, self.bounds[bucket]
        return high - (high - low) * (cumulative[bucket] - rank) / self.counts[bucket]


class MetricsPage(Collector):
    """Collects the samples of one scrape. A name may be added again with other labels."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        self._prefix = ""
        self._labels: dict[str, str] = {}

    def section(self, prefix: str = "", **labels: str) -> Self:
        """Returns a view of this page that adds the prefix and the labels to each sample."""
        section = copy(self)
        section._prefix, section._labels = self._prefix + prefix, self._labels | labels
        return section

    def gauge(self, name: str, text: str, value: float, /, **labels: str) -> None:
        self._add("gauge", name, text, "", value, labels)

    def counter(self, name: str, text: str, value: float, /, **labels: str) -> None:
        self._add("counter", name, text, "_total", value, labels)

    def histogram(self, name: str, text: str, values: Histogram) -> None:
        counts = list(accumulate(values.counts))
        for bound, count in zip((*map(float, values.bounds), "+Inf"), counts, strict=True):
            self._add("histogram", name, text, "_bucket", count, {"le": str(bound)})
        self._add("histogram", name, text, "_count", counts[-1], {})
        self._add("histogram", name, text, "_sum", values.total, {})

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def render(self) -> bytes:
        return generate_latest(self)

    def _add(
        self, kind: str, name: str, text: str, suffix: str, value: float, labels: dict[str, str]
    ) -> None:
        name = self._prefix + name
        if name not in self._families:
            self._families[name] = Metric(name, text, kind)
        self._families[name].add_sample(name + suffix, self._labels | labels, value)
