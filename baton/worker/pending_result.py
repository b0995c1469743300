"""Brings a step's tokens back to the host, without waiting for them until someone asks."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import isfinite, isnan
from typing import NamedTuple

from torch import Tensor

from baton.core.request import PromptOutput, Token
from baton.engine.step import Step, StepResult, StepTiming
from baton.kernels.events import DeviceEvent, record_event
from baton.kernels.metadata import NO_TOKEN
from baton.worker.output_heads.runner import PendingReading
from baton.worker.sampler import Picks


class StepMarks(NamedTuple):
    previous_end: DeviceEvent
    start: DeviceEvent
    end: DeviceEvent


class Guesses(NamedTuple):
    """The drafts that the runner made, on their way to the host."""

    spans: Sequence[int]
    token_ids: Tensor


class PendingResult:
    def __init__(
        self,
        step: Step,
        marks: StepMarks,
        token_ids: Tensor,
        picks: Sequence[Picks],
        readings: Mapping[int, PendingReading],
        failures: Mapping[int, str],
        guesses: Guesses | None = None,
        deferred: frozenset[int] = frozenset(),
    ) -> None:
        self._step = step
        self._marks = marks
        self._picks = picks
        self._readings = readings
        self._failures = failures
        self._guesses = guesses
        self._deferred = deferred
        self._token_ids = token_ids.to("cpu", non_blocking=True)
        self._copied = record_event(token_ids.device)

    def timing(self) -> StepTiming:
        previous_end, start, end = self._marks
        return StepTiming(start.ms_since(previous_end) / 1e3, end.ms_since(start) / 1e3)

    def token_of(self, row: int) -> int:
        """What the row's next step takes as its input."""
        return max(self._by_row[row], 0)

    @cached_property
    def _by_row(self) -> dict[int, int]:
        self._copied.wait()
        rows = (span.row for span in self._step.spans)
        return dict(zip(rows, self._token_ids.tolist(), strict=False))  # a graph has padding

    def result(self) -> StepResult:
        self._copied.wait()
        drawn = self._token_ids.tolist()[: len(self._step.spans)]  # a graph has padding
        tokens: list[tuple[Token, ...]] = [
            (Token(token_id),) if span.samples else ()
            for span, token_id in zip(self._step.spans, drawn, strict=True)
        ]
        for span in {span for picks in self._picks for span in picks.spans}:
            tokens[span] = ()
        for spans, token_ids, scores in self._picks:
            logprobs = scores.read() if scores else [None] * len(spans)
            for span, token in zip(spans, map(Token, token_ids.tolist(), logprobs), strict=True):
                tokens[span] += (token,)
        for span in self._deferred:
            tokens[span] = ()
        readings = {span: read() for span, read in self._readings.items()}
        made = self._guesses
        guesses = dict(zip(made.spans, made.token_ids.tolist(), strict=True)) if made else {}
        non_finite = {span for span, reading in readings.items() if not _is_finite(reading)}
        if NO_TOKEN in drawn:
            non_finite |= {span for span, token_id in enumerate(drawn) if token_id == NO_TOKEN}
        return StepResult(
            tokens, readings, self._failures, guesses, frozenset(non_finite), self._deferred
        )


def _is_finite(reading: PromptOutput) -> bool:
    """A logit of NaN or plus infinity makes NaN of every log-probability in its row."""
    has_nan = any(isnan(each.chosen) for each in reading.logprobs)
    return not has_nan and all(map(isfinite, reading.embedding))
