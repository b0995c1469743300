"""Builds a node's OpenTelemetry spans from the envelopes that its front process relays.

Tracing therefore costs the rank nothing.
"""

from contextlib import suppress
from dataclasses import dataclass

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from baton.core.messages import (
    Commit,
    Ended,
    Grant,
    GrantAbandoned,
    GrantDrained,
    GrantId,
    HandedOff,
    Refused,
    Submit,
    TokenBatch,
    TokenOutput,
)
from baton.core.request import Request
from baton.telemetry.tracing import TRACE_PROPAGATOR, set_transfer_attributes
from baton.wire import codec

_TRACED_INCOMING = codec.kinds(Submit, Grant)
_TRACED_OUTGOING = codec.kinds(
    Refused, HandedOff, TokenOutput, TokenBatch, Ended, Commit, GrantDrained, GrantAbandoned
)


@dataclass
class _AttemptSpans:
    """The open spans of one attempt on its decode node."""

    root: Span
    phase: Span  # a child span: first for the prompt, and from the first token for generation
    has_token: bool = False


class NodeTracer:
    """An `Interceptor` that traces the attempts and grants whose request has a `traceparent`."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._attempts: dict[str, dict[int, _AttemptSpans]] = {}  # by peer
        self._grants: dict[str, dict[GrantId, Span]] = {}

    def on_received(self, peer: str, envelope: bytes) -> None:
        with suppress(codec.MalformedError):  # the rank closes the stream
            for message in codec.decode(envelope, _TRACED_INCOMING):
                match message:
                    case Submit(number, request, prefill) if request.traceparent:
                        root = self._start_span("decode", request)
                        phase = self._start_child(root, "await KV" if prefill else "compute prompt")
                        self._attempts.setdefault(peer, {})[number] = _AttemptSpans(root, phase)
                    case Grant(id=grant, request=request) if request.traceparent:
                        self._grants.setdefault(peer, {})[grant] = self._start_span(
                            "prefill", request
                        )

    def on_sent(self, peer: str, envelope: bytes) -> None:
        attempts, grants = self._attempts.get(peer, {}), self._grants.get(peer, {})
        for message in codec.decode(envelope, _TRACED_OUTGOING) if attempts or grants else ():
            match message:
                case TokenBatch(numbers):
                    for number in numbers:
                        if (attempt := attempts.get(number)) and not attempt.has_token:
                            self._start_generation(attempt)
                case TokenOutput(number) if number in attempts and not attempts[number].has_token:
                    self._start_generation(attempts[number])
                case HandedOff(number, transfer) if number in attempts:
                    set_transfer_attributes(attempts[number].phase, transfer)
                case Refused(number) if attempt := attempts.pop(number, None):
                    attempt.root.set_attribute("baton.refused", True)
                    _end(attempt.phase, attempt.root)
                case Ended(number) if attempt := attempts.pop(number, None):
                    computed = message.computed_prompt_tokens
                    attempt.root.set_attribute("baton.computed_prompt_tokens", computed)
                    attempt.root.set_attribute("baton.preemptions", message.preemptions)
                    _end(attempt.phase, attempt.root, error=None if message.kept else message.error)
                case Commit(grant, _, transfer, hits) if span := grants.pop(grant, None):
                    set_transfer_attributes(span, transfer)
                    span.set_attribute("baton.cached_tokens", hits.total)
                    _end(span)
                case GrantDrained(grant, reason) | GrantAbandoned(grant, reason) if grant in grants:
                    _end(grants.pop(grant), error=reason)

    def on_closed(self, peer: str) -> None:
        attempts = self._attempts.pop(peer, {}).values()
        spans = [span for attempt in attempts for span in (attempt.phase, attempt.root)]
        _end(*spans, *self._grants.pop(peer, {}).values(), error="the stream closed")

    def _start_span(self, name: str, request: Request) -> Span:
        parent = TRACE_PROPAGATOR.extract({"traceparent": request.traceparent})
        sizes = {
            "baton.known_tokens": len(request.token_ids),
            "baton.choices": len(request.choices),
        }
        return self._tracer.start_span(name, parent, SpanKind.SERVER, sizes)

    def _start_child(self, root: Span, name: str) -> Span:
        return self._tracer.start_span(name, set_span_in_context(root))

    def _start_generation(self, attempt: _AttemptSpans) -> None:
        attempt.phase.end()
        attempt.phase, attempt.has_token = self._start_child(attempt.root, "generate"), True


def _end(*spans: Span, error: str | None = None) -> None:
    for span in spans:
        if error:
            span.set_status(StatusCode.ERROR, error)
        span.end()
