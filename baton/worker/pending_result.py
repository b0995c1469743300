"""Copies a step's results to the host, and waits for them only when they are asked for."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from baton.core.request import Token
from baton.engine.step import Step, StepResult, StepTiming
from baton.kernels.events import DeviceEvent, record_event
from baton.kernels.metadata import NO_TOKEN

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
        self, step: Step, events: StepEvents, token_ids: Tensor, outputs: Sequence[PendingOutput]
    ) -> None:
        """`token_ids` has one token for each span, and then a graph's padding."""
        self.events = events
        self._step = step
        self._outputs = outputs
        self._token_ids = token_ids.to("cpu", non_blocking=True)
        self._copied = record_event(token_ids.device)

    def result(self) -> StepResult:
        self._copied.wait()
        sampled = self._token_ids.tolist()[: len(self._step.spans)]
        tokens: list[tuple[Token, ...]] = [
            (Token(token_id),) if span.samples else ()
            for span, token_id in zip(self._step.spans, sampled, strict=True)
        ]
        result = StepResult(tokens)
        if NO_TOKEN in sampled:
            non_finite = (index for index, token_id in enumerate(sampled) if token_id == NO_TOKEN)
            result = result._replace(non_finite=frozenset(non_finite))
        for add_output in self._outputs:
            result = add_output(result)
        return result

    def timing(self) -> StepTiming:
        previous_end, start, end = self.events
        return StepTiming(start.ms_since(previous_end) / 1e3, end.ms_since(start) / 1e3)

    def token_of(self, row: int) -> int:
        """Waits for the token that the row's next step takes as its input."""
        return max(self._tokens_by_row[row], 0)

    @cached_property
    def _tokens_by_row(self) -> dict[int, int]:
        self._copied.wait()
        rows = (span.row for span in self._step.spans)
        return dict(zip(rows, self._token_ids.tolist(), strict=False))
