"""Copies a step's results to the host, and waits for them only when they are asked for."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from baton.core.request import Token
from baton.engine.step import Step, StepResult, StepTiming
from baton.kernels.events import DeviceEvent, record_event
from baton.kernels.metadata import NO_TOKEN
from baton.worker.device_copy import copy_to_host

# Adds something to a step's result. It is called once the step's copies have reached the host.
PendingOutput = Callable[[StepResult], StepResult]


class StepEvents(NamedTuple):
    """The points on the device's stream that time a step."""

    previous_end: DeviceEvent
    start: DeviceEvent
    end: DeviceEvent


class PendingResult:
    """The result of a launched step, on its way from the device."""

    def __init__(
        self,
        step: Step,
        events: StepEvents,
        token_ids: Tensor,
        num_accepted: Tensor,
        outputs: Sequence[PendingOutput],
    ) -> None:
        """`token_ids` is by row of logits, with a graph's padding. `num_accepted` is by row."""
        self.events = events
        self._step = step
        self._outputs = outputs
        self._token_ids = copy_to_host(token_ids)
        self._num_accepted = copy_to_host(num_accepted) if step.has_drafts else None
        self._copied = record_event(token_ids.device)

    def result(self) -> StepResult:
        result = self._plain_result() if self._num_accepted is None else self._verified_result()
        for add_output in self._outputs:
            result = add_output(result)
        return result

    def timing(self) -> StepTiming:
        previous_end, start, end = self.events
        return StepTiming(start.ms_since(previous_end) / 1e3, end.ms_since(start) / 1e3)

    def tokens_of(self, row: int) -> list[int]:
        """Waits for the row's accepted drafts and the token after them, which may be NO_TOKEN."""
        return self._tokens_by_row[row]

    def _plain_result(self) -> StepResult:
        self._copied.wait()
        sampled = self._token_ids.tolist()[: len(self._step.spans)]
        tokens: list[tuple[Token, ...]] = [
            (Token(token_id),) if span.samples else ()
            for span, token_id in zip(self._step.spans, sampled, strict=True)
        ]
        if NO_TOKEN not in sampled:
            return StepResult(tokens)
        non_finite = (index for index, token_id in enumerate(sampled) if token_id == NO_TOKEN)
        return StepResult(tokens, non_finite=frozenset(non_finite))

    def _verified_result(self) -> StepResult:
        """Within a span a NaN spreads to earlier tokens, so one with drafts gets another try."""
        spans = self._step.spans
        sampled = [self._tokens_by_row[span.row] for span in spans]
        non_finite = frozenset(index for index, ids in enumerate(sampled) if ids[-1] == NO_TOKEN)
        deferred = frozenset(index for index in non_finite if spans[index].drafts)
        tokens = [() if i in deferred else tuple(map(Token, ids)) for i, ids in enumerate(sampled)]
        return StepResult(tokens, non_finite=non_finite - deferred, deferred=deferred)

    @cached_property
    def _tokens_by_row(self) -> dict[int, list[int]]:
        self._copied.wait()
        spans, sampled = self._step.spans, self._token_ids.tolist()
        if self._num_accepted is None:
            return {span.row: [token] for span, token in zip(spans, sampled, strict=False)}
        num_accepted = self._num_accepted.tolist()
        firsts = accumulate((span.size for span in spans), initial=0)
        return {
            span.row: sampled[first : first + num_accepted[span.row] + 1]
            for span, first in zip(spans, firsts, strict=False)
        }
