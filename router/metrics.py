"""The router's Prometheus metrics."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.cluster import Cluster
from router.job import JobState, Record

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180)


class Metrics:
    def __init__(self, cluster: Cluster) -> None:
        registry = self._registry = CollectorRegistry()
        registry.register(_ClusterCollector(cluster))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}", text, labels, registry=registry)

        self._requests = counter("requests", "Requests that have ended.", "outcome")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of ended requests.")
        self._generated = counter("generation_tokens", "Tokens generated for ended requests.")
        self._sent_bytes = counter("transfer_bytes", "KV bytes handed off.", "transport")
        self.time_to_first_token = Histogram(
            "baton_time_to_first_token_seconds",
            "From queueing a request to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        for outcome in (JobState.FINISHED, JobState.ABORTED, JobState.FAILED):
            self._requests.labels(outcome.value)

    def count(self, record: Record, completion_tokens: int) -> None:
        self._requests.labels(record.state.value).inc()
        self._prompt_tokens.inc(record.prompt_tokens)
        self._generated.inc(completion_tokens)
        for transfer in filter(None, (attempt.transfer for attempt in record.attempts)):
            self._sent_bytes.labels(transfer.transport).inc(transfer.sent_bytes)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _ClusterCollector(Collector):
    """Reads the queue and the nodes' last reports at each scrape."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "baton_queued_requests", "Requests waiting for a node.", self._cluster.queued
        )
        yield CounterMetricFamily(
            "baton_media_upload_bytes",
            "Images and video sent to nodes.",
            self._cluster.uploads.sent_bytes,
        )
        labels = ["node", "role"]
        running = GaugeMetricFamily("baton_node_running", "Sequences running.", labels=labels)
        waiting = GaugeMetricFamily(
            "baton_node_waiting", "Requests waiting for blocks or a commit.", labels=labels
        )
        blocks = GaugeMetricFamily("baton_node_blocks", "KV blocks.", labels=[*labels, "state"])
        computed = CounterMetricFamily(
            "baton_node_computed_tokens", "Tokens run through the model.", labels=labels
        )
        preemptions = CounterMetricFamily(
            "baton_node_preemptions", "Sequences that gave up their blocks.", labels=labels
        )
        busy = CounterMetricFamily(
            "baton_node_busy_seconds", "Time that the device spent in steps.", labels=labels
        )
        drafts = CounterMetricFamily(
            "baton_node_draft_tokens", "Speculative tokens.", labels=[*labels, "outcome"]
        )
        for node in self._cluster.nodes:
            values, status = [node.info.id, node.info.role.value], node.status
            running.add_metric(values, status.running)
            waiting.add_metric(values, status.waiting)
            computed.add_metric(values, status.computed_tokens)
            preemptions.add_metric(values, status.preemptions)
            busy.add_metric(values, status.busy_s)
            drafts.add_metric([*values, "accepted"], status.accepted_tokens)
            drafts.add_metric([*values, "rejected"], status.drafted_tokens - status.accepted_tokens)
            for state, count in asdict(status.blocks).items():
                if state != "total":
                    blocks.add_metric([*values, state], count)
        yield from (running, waiting, blocks, computed, preemptions, busy, drafts)
