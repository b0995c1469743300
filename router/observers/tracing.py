"""The router's part of a request's trace. All but the outermost span are made from its record."""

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
from router.observers.base import HttpCall, PhaseTimes, RequestObserver, outcome_of
from router.requests.stream import RequestStream


class RequestTracer(RequestObserver):
    def __init__(self, tracer: Tracer, model: str) -> None:
        self._tracer = tracer
        self._model = model
        self._open: dict[RequestStream, Span] = {}

    def queued(self, answer: RequestStream, call: HttpCall) -> None:
        record = answer.record
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in call.headers}
        attributes = {
            "http.request.method": call.method,
            "http.route": call.path,
            "gen_ai.request.model": self._model,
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
        self._open[answer] = span
        record.trace_id = format_trace_id(span.get_span_context().trace_id)
        self._within(span, "prepare", call.received_s).end(_epoch_ns(record.arrived_s))
        passed_on: dict[str, str] = {}
        TRACE_PROPAGATOR.inject(passed_on, set_span_in_context(span))
        for choice in answer.choices:
            choice.sequence.request = replace(
                choice.sequence.request, traceparent=passed_on["traceparent"]
            )

    def ended(self, answer: RequestStream) -> None:
        if (span := self._open.pop(answer, None)) is None:
            return
        record, outcome = answer.record, outcome_of(answer)
        assert record.ended_s
        placed_s = record.arrived_s + PhaseTimes.of(answer).queue_s
        self._within(span, "queue", record.arrived_s).end(_epoch_ns(placed_s))
        for attempt in record.attempts:  # a node that dies sends no span, so these tell of it
            child = self._within(span, "attempt", attempt.placed_s)
            child.set_attribute("baton.decode_node", attempt.decode_node)
            child.set_attribute("baton.resumed_tokens", attempt.resumed_tokens)
            if attempt.prefill_node:
                child.set_attribute("baton.prefill_node", attempt.prefill_node)
            if attempt.first_token_s:
                child.add_event("first token", timestamp=_epoch_ns(attempt.first_token_s))
            if attempt.error:
                child.set_status(StatusCode.ERROR, attempt.error)
            child.end(_epoch_ns(attempt.ended_s or record.ended_s))
        span.set_attributes(
            {
                "gen_ai.usage.input_tokens": record.prompt_tokens,
                "gen_ai.usage.output_tokens": record.completion_tokens,
                "baton.cached_tokens": answer.cached_tokens,
                "baton.outcome": outcome.value,
            }
        )
        if outcome in (RequestOutcome.FAILED, RequestOutcome.REJECTED):
            span.set_status(StatusCode.ERROR, record.error)
        span.end()

    def _within(self, span: Span, name: str, start_s: float) -> Span:
        parent = set_span_in_context(span)
        return self._tracer.start_span(name, parent, start_time=_epoch_ns(start_s))


def _epoch_ns(monotonic_s: float) -> int:
    return time.time_ns() - round((time.monotonic() - monotonic_s) * 1e9)
