"""The router's part of a request's OpenTelemetry trace."""

import time
from dataclasses import replace

from opentelemetry.trace import (
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    format_trace_id,
    set_span_in_context,
)

from baton.telemetry.request_metrics import RequestOutcome
from baton.telemetry.tracing import TRACE_PROPAGATOR
from router.observers.summary import PhaseTimes, outcome_of
from router.requests.observer import HttpCall, RequestObserver
from router.requests.stream import RequestStream


class RequestTracer(RequestObserver):
    """Opens a span for each request, and passes its `traceparent` to the nodes.

    The spans for the queue and the attempts are made from the record when the request ends.
    """

    def __init__(self, tracer: Tracer, model_name: str) -> None:
        self._tracer = tracer
        self._model_name = model_name
        self._open: dict[RequestStream, Span] = {}

    def on_queued(self, stream: RequestStream, call: HttpCall) -> None:
        record = stream.record
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in call.headers}
        attributes = {
            "http.request.method": call.method,
            "http.route": call.path,
            "gen_ai.request.model": stream.model_name(self._model_name),
            "gen_ai.response.id": record.id,
        }
        span = self._tracer.start_span(
            f"{call.method} {call.path}",
            TRACE_PROPAGATOR.extract(headers),
            SpanKind.SERVER,
            attributes,
            start_time=_epoch_ns(call.received_s),
        )
        if not span.is_recording():
            return
        self._open[stream] = span
        record.trace_id = format_trace_id(span.get_span_context().trace_id)
        self._child(span, "prepare", call.received_s).end(_epoch_ns(record.arrived_s))
        carrier: dict[str, str] = {}
        TRACE_PROPAGATOR.inject(carrier, set_span_in_context(span))
        for choice in stream.choices:
            choice.sequence.request = replace(
                choice.sequence.request, traceparent=carrier["traceparent"]
            )

    def on_ended(self, stream: RequestStream) -> None:
        if (span := self._open.pop(stream, None)) is None:
            return
        record, outcome = stream.record, outcome_of(stream)
        assert record.ended_s
        placed_s = record.arrived_s + PhaseTimes.of(stream.record).queue_s
        self._child(span, "queue", record.arrived_s).end(_epoch_ns(placed_s))
        for attempt in record.attempts:  # these also cover a node that died and sent no span
            child = self._child(span, "attempt", attempt.placed_s)
            child.set_attribute("baton.decode_node", attempt.decode_node)
            child.set_attribute("baton.resumed_tokens", attempt.resumed_tokens)
            if attempt.prefill_node:
                child.set_attribute("baton.prefill_node", attempt.prefill_node)
            if attempt.moved_from:
                child.set_attribute("baton.moved_from", attempt.moved_from)
            if attempt.first_token_s:
                child.add_event("first token", timestamp=_epoch_ns(attempt.first_token_s))
            if attempt.error:
                child.set_status(StatusCode.ERROR, attempt.error)
            child.end(_epoch_ns(attempt.ended_s or record.ended_s))
        span.set_attributes(
            {
                "gen_ai.usage.input_tokens": record.prompt_tokens,
                "gen_ai.usage.output_tokens": record.completion_tokens,
                "baton.cached_tokens": stream.cached_tokens,
                "baton.outcome": outcome.value,
            }
        )
        if outcome in (RequestOutcome.FAILED, RequestOutcome.REJECTED):
            span.set_status(StatusCode.ERROR, record.error)
        span.end()

    def _child(self, span: Span, name: str, start_s: float) -> Span:
        parent = set_span_in_context(span)
        return self._tracer.start_span(name, parent, start_time=_epoch_ns(start_s))


def _epoch_ns(monotonic_s: float) -> int:
    return time.time_ns() - round((time.monotonic() - monotonic_s) * 1e9)
