"""The router's metrics: its own requests, and its nodes' last reports."""

import time
from dataclasses import replace

from baton.core.request import FinishReason
from baton.core.settings import MetricsStyle
from baton.telemetry.compat_metrics import ServerStats, add_compat_metrics
from baton.telemetry.metrics import MetricsPage
from baton.telemetry.node_metrics import NodeSnapshot, add_node_metrics, add_node_state
from baton.telemetry.request_metrics import RequestOutcome, RequestTotals, add_request_metrics
from router.cluster.connection import ClusterConnection
from router.control.role_changer import RoleChanger
from router.dispatch.sequence import RequestState
from router.observers.base import (
    HttpCall,
    PhaseTimes,
    RequestObserver,
    outcome_of,
    outcome_of_error,
)
from router.observers.history import MetricsHistory
from router.requests.stream import RequestStream


class RouterMetrics(RequestObserver):
    def __init__(
        self, cluster: ClusterConnection, mover: RoleChanger, model: str, style: MetricsStyle
    ) -> None:
        self._cluster = cluster
        self._mover = mover
        self._model = model
        self._style = style
        self._totals = RequestTotals(cluster.token_stats.between_tokens)
        self._live: set[RequestStream] = set()
        self.activity = MetricsHistory(time.monotonic(), self._totals)
        cluster.when_ticked = self._sample

    def queued(self, answer: RequestStream, call: HttpCall) -> None:
        self._live.add(answer)
        self._totals.preparation.observe(answer.record.arrived_s - call.received_s)

    def started(self, answer: RequestStream) -> None:
        totals, (queue_s, prefill_s, _) = self._totals, PhaseTimes.of(answer)
        assert prefill_s is not None
        totals.queue.observe(queue_s)
        totals.prefill.observe(prefill_s)
        totals.first_token.observe(queue_s + prefill_s)

    def ended(self, answer: RequestStream) -> None:
        self._live.remove(answer)
        totals, record, outcome = self._totals, answer.record, outcome_of(answer)
        queue_s, prefill_s, decode_s = PhaseTimes.of(answer)
        totals.outcomes[outcome] += 1
        totals.generated_tokens += record.completion_tokens
        for attempt in record.attempts:
            if transfer := attempt.transfer:
                totals.exposed_transfer.observe(transfer.exposed_ms / 1000)
        if record.state is not RequestState.FAILED:
            # A choice that no node has finished was ended here, by a stop string or an abort.
            ours = FinishReason.STOP if outcome is RequestOutcome.FINISHED else FinishReason.ABORT
            for choice in answer.choices:
                totals.finish_reasons[choice.sequence.finish_reason or ours] += 1
        if prefill_s is None or decode_s is None:
            totals.queue.observe(queue_s)
            return
        totals.prompt_tokens += record.prompt_tokens
        totals.cached_tokens += answer.cached_tokens
        if outcome is RequestOutcome.FINISHED:
            totals.decode.observe(decode_s)
            totals.inference.observe(prefill_s + decode_s)
            totals.duration.observe(queue_s + prefill_s + decode_s)
            totals.prompt_lengths.observe(record.prompt_tokens)
            totals.output_lengths.observe(record.completion_tokens)

    def turned_away(self, error: Exception) -> None:
        self._totals.outcomes[outcome_of_error(error)] += 1

    def render(self) -> bytes:
        self._collect_sent_bytes()
        page, cluster, totals = MetricsPage(), self._cluster, self._with_live_tokens()
        waiting = sum(answer.record.state is RequestState.QUEUED for answer in self._live)
        running = len(self._live) - waiting
        own = page.section("baton_")
        own.gauge("router_state", "1, under the router's state.", 1, state=cluster.state)
        version = cluster.desired_state.weights.version
        own.gauge("weight_version_info", "1, under the weights' version.", 1, version=version)
        if checkpoint := cluster.checkpoint_id:
            text = "1, under the checkpoint that new requests go to."
            own.gauge("checkpoint_info", text, 1, checkpoint=checkpoint)
        text = "Changes of checkpoint, made because no node of the last was left to decode."
        own.counter("checkpoint_fallbacks", text, cluster.served.fallbacks)
        own.gauge("running_requests", "Requests that nodes are working on.", running)
        own.gauge("queued_requests", "Requests waiting for a node.", cluster.queued)
        own.gauge("queued_tokens", "Their tokens.", cluster.queued_tokens)
        own.counter(
            "replays", "Attempts that failed and were made again.", cluster.token_stats.replays
        )
        own.counter("media_upload_bytes", "Pictures sent to nodes.", cluster.uploads.sent_bytes)
        for role, count in (self._mover.wanted() or {}).items():
            own.gauge("wanted_nodes", "Nodes that the pool needs to meet --slo.", count, role=role)
        add_request_metrics(page, totals)
        # A node that has restarted may be here twice for a while, and a series must not be.
        nodes = {node.info.id: node for node in cluster.nodes}
        for name, node in nodes.items():
            add_node_state(page, name, node.info.role, node.state)
            add_node_metrics(page, NodeSnapshot(node.info, node.status))
            if node.mismatch:
                text = "1, under how the node's checkpoint differs from the served one."
                own.gauge("node_mismatch", text, 1, node=name, difference=node.mismatch)
        decoders = [
            NodeSnapshot(n.info, n.status) for n in nodes.values() if n.decodes and not n.mismatch
        ]
        add_compat_metrics(
            page, self._style, ServerStats(self._model, running, waiting, decoders, totals)
        )
        return page.render()

    def _sample(self) -> None:
        if self.activity.is_due(now_s := time.monotonic()):
            self._collect_sent_bytes()
            self.activity.sample(now_s, self._with_live_tokens(), self._cluster.queued)

    def _collect_sent_bytes(self) -> None:
        by_transport = self._totals.sent_bytes
        for route, size in self._cluster.token_stats.take_sent_bytes().items():
            by_transport[route.transport] = by_transport.get(route.transport, 0) + size
            self.activity.count_sent(route, size)

    def _with_live_tokens(self) -> RequestTotals:
        """Else a long answer would show as a burst at its end."""
        totals = replace(self._totals)
        for answer in self._live:
            if answer.record.first_token_s:
                totals.prompt_tokens += answer.record.prompt_tokens
                totals.cached_tokens += answer.cached_tokens
                totals.generated_tokens += answer.completion_tokens
        return totals
