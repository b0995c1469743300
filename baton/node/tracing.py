"""Makes a node's spans of the envelopes that its front relays. The rank has no part in it."""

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

_OPENERS = codec.kinds(Submit, Grant)
_NEWS = codec.kinds(
    Refused, HandedOff, TokenOutput, TokenBatch, Ended, Commit, GrantDrained, GrantAbandoned
)


@dataclass
class _Attempt:
    whole: Span
    phase: Span  # the prompt's, and from the first token on the answer's
    has_token: bool = False


class NodeTracer:
    """A `Tap`. Only requests that their router traces carry a `traceparent`."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._attempts: dict[str, dict[int, _Attempt]] = {}  # by peer
        self._grants: dict[str, dict[GrantId, Span]] = {}

    def heard(self, peer: str, envelope: bytes) -> None:
        with suppress(codec.MalformedError):  # the rank deals with that
            for message in codec.decode(envelope, _OPENERS):
                match message:
                    case Submit(number, request, prefill) if request.traceparent:
                        whole = self._open("decode", request)
                        phase = self._within(whole, "await KV" if prefill else "compute prompt")
                        self._attempts.setdefault(peer, {})[number] = _Attempt(whole, phase)
                    case Grant(id=grant, request=request) if request.traceparent:
                        self._grants.setdefault(peer, {})[grant] = self._open("prefill", request)

    def said(self, peer: str, envelope: bytes) -> None:
        attempts, grants = self._attempts.get(peer, {}), self._grants.get(peer, {})
        for message in codec.decode(envelope, _NEWS) if attempts or grants else ():
            match message:
                case TokenBatch(numbers):
                    for number in numbers:
                        if (attempt := attempts.get(number)) and not attempt.has_token:
                            self._begin_answer(attempt)
                case TokenOutput(number) if number in attempts and not attempts[number].has_token:
                    self._begin_answer(attempts[number])
                case HandedOff(number, transfer) if number in attempts:
                    set_transfer_attributes(attempts[number].phase, transfer)
                case Refused(number) if attempt := attempts.pop(number, None):
                    attempt.whole.set_attribute("baton.refused", True)
                    _end(attempt.phase, attempt.whole)
                case Ended(number) if attempt := attempts.pop(number, None):
                    computed = message.computed_prompt_tokens
                    attempt.whole.set_attribute("baton.computed_prompt_tokens", computed)
                    attempt.whole.set_attribute("baton.preemptions", message.preemptions)
                    _end(attempt.phase, attempt.whole, error=message.error)
                case Commit(grant, _, transfer, cached) if span := grants.pop(grant, None):
                    set_transfer_attributes(span, transfer)
                    span.set_attribute("baton.cached_tokens", cached)
                    _end(span)
                case GrantDrained(grant, reason) | GrantAbandoned(grant, reason) if grant in grants:
                    _end(grants.pop(grant), error=reason)

    def lost(self, peer: str) -> None:
        attempts = self._attempts.pop(peer, {}).values()
        spans = [span for attempt in attempts for span in (attempt.phase, attempt.whole)]
        _end(*spans, *self._grants.pop(peer, {}).values(), error="the stream closed")

    def _open(self, name: str, request: Request) -> Span:
        parent = TRACE_PROPAGATOR.extract({"traceparent": request.traceparent})
        sizes = {
            "baton.known_tokens": len(request.token_ids),
            "baton.choices": len(request.choices),
        }
        return self._tracer.start_span(name, parent, SpanKind.SERVER, sizes)

    def _within(self, whole: Span, name: str) -> Span:
        return self._tracer.start_span(name, set_span_in_context(whole))

    def _begin_answer(self, attempt: _Attempt) -> None:
        attempt.phase.end()
        attempt.phase, attempt.has_token = self._within(attempt.whole, "generate"), True


def _end(*spans: Span, error: str | None = None) -> None:
    for span in spans:
        if error:
            span.set_status(StatusCode.ERROR, error)
        span.end()
