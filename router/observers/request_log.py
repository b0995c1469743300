"""Writes a line to the log for each request that ends."""

import logging

from baton.checkpoint.tokenizer import Tokenizer
from baton.telemetry import logs
from router.observers.base import PhaseTimes, RequestObserver, outcome_of
from router.requests.stream import RequestStream

log = logging.getLogger(__name__)


class RequestLog(RequestObserver):
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        """With a `tokenizer`, lines hold the prompts as the model saw them."""
        self._tokenizer = tokenizer

    def ended(self, answer: RequestStream) -> None:
        record, phases = answer.record, PhaseTimes.of(answer)
        last = record.attempts[-1] if record.attempts else None
        transfer = last.transfer if last else None
        fields = logs.fields(
            request_id=record.id,
            trace_id=record.trace_id,
            outcome=outcome_of(answer).value,
            prompt_tokens=record.prompt_tokens,
            cached_tokens=answer.cached_tokens,
            completion_tokens=record.completion_tokens,
            queue_ms=_ms(phases.queue_s),
            prefill_ms=_ms(phases.prefill_s),
            transfer_exposed_ms=round(transfer.exposed_ms, 1) if transfer else None,
            decode_ms=_ms(phases.decode_s),
            failed_attempts=sum(attempt.error is not None for attempt in record.attempts),
            preemptions=sum(attempt.preemptions or 0 for attempt in record.attempts),
            prefill_node=last.prefill_node if last else None,
            decode_node=last.decode_node if last else None,
            transport=transfer.transport if transfer else None,
            prompts=self._prompts(answer),
        )
        log.info("request ended", extra=fields)

    def _prompts(self, answer: RequestStream) -> list[str] | None:
        if not self._tokenizer:
            return None
        prompts = (sequence.request.token_ids for sequence in answer.leaders)
        return [self._tokenizer.decode(each, skip_special_tokens=False) for each in prompts]


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
