"""The full simulator's model runner."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import NamedTuple

from baton.core.request import Request, Token
from baton.engine.step import Span, StepResult, StepTiming
from baton.engine.step_cost import StepLoad
from baton_cli.planner.simulation.clock import Clock
from baton_cli.planner.simulation.harness import QueuedStep
from baton_cli.planner.simulation.profile import Profile

_TOKEN = Token(0)


class _Range(NamedTuple):
    """The positions that the device really computes for a span."""

    start: int
    size: int


@dataclass(slots=True)
class _Row:
    """A sequence's progress, as the scheduler sees it and as the runner has simulated it."""

    request: Request
    scheduled: int = 0  # where its last span ended
    computed: int = 0  # beyond `scheduled`, after repeats

    def advance(self, span: Span) -> _Range:
        """Applies a span, and returns the part of it that repeats have not covered."""
        is_ahead = span.start == self.scheduled < self.computed
        work = _Range(self.computed, span.samples) if is_ahead else _Range(span.start, span.size)
        self.scheduled, self.computed = span.start + span.size, work.start + work.size
        return work


@dataclass(slots=True)
class _RunningStep:
    """The step that is on the simulated device, and how often it runs."""

    queued: QueuedStep
    started_s: float
    step_s: float
    repeats: int


class SimulatedRunner:
    """Lets each step's predicted time pass, and samples token 0 for every sequence.

    Most decode steps equal the one before. So the runner repeats such a step until the batch
    changes, and returns all the tokens in one result. The scheduler then asks for those tokens' KV
    in a later span, which costs nothing, because that time has already passed.
    """

    def __init__(
        self,
        clock: Clock,
        profile: Profile,
        waiting: deque[QueuedStep],
        max_repeats: Callable[[int], int],
        on_done: Callable[[QueuedStep, StepResult, StepTiming, int], None],
    ) -> None:
        """`max_repeats` takes a batch size. The last argument of `on_done` is the repeats."""
        self._clock = clock
        self._profile = profile
        self._max_repeats = max_repeats
        self._on_done = on_done
        self._rows: dict[int, _Row] = {}
        self._waiting = waiting
        self._current: _RunningStep | None = None
        self._ended_s = 0.0

    def start_next(self) -> None:
        """Starts the next waiting step, if the device is idle."""
        if self._waiting and not self._current:
            self._start(self._waiting.popleft())

    def interrupt(self) -> None:
        """Makes the current repeat the last, because the batch has changed."""
        if current := self._current:
            started = max(ceil((self._clock.now_s - current.started_s) / current.step_s), 1)
            if started < current.repeats:
                self._begin(replace(current, repeats=started))

    def _start(self, queued: QueuedStep) -> None:
        step, rows = queued.step, self._rows
        for row, request in step.new_sequences:
            rows[row] = _Row(request)
        ranges = [rows[span.row].advance(span) for span in step.spans]
        repeats = self._count_repeats(step.spans, ranges)
        if repeats > 1:  # contexts grow meanwhile
            ranges = [_Range(start + repeats // 2, size) for start, size in ranges]
        step_s = self._profile.predict_s(StepLoad.of(ranges))
        self._begin(_RunningStep(queued, self._clock.now_s, step_s, repeats))

    def _count_repeats(self, spans: tuple[Span, ...], ranges: list[_Range]) -> int:
        """Returns how often to run a step: until the batch changes or an answer nearly ends."""
        if not self._waiting or (following := self._waiting[0].step).new_sequences:
            return 1
        if {span.row for span in following.spans} != {span.row for span in spans}:
            return 1
        repeats = self._max_repeats(len(spans))
        for span, (start, size) in zip(spans, ranges, strict=True):
            request = self._rows[span.row].request
            if size != 1 or not span.samples or start < len(request.token_ids):
                return 1
            repeats = min(repeats, request.max_len - start - 2)
        return max(repeats, 1)

    def _begin(self, current: _RunningStep) -> None:
        self._current = current
        ends_s = current.started_s + current.repeats * current.step_s
        self._clock.at(ends_s, partial(self._end, current))

    def _end(self, current: _RunningStep) -> None:
        if current is not self._current:  # it was interrupted
            return
        now_s, spans, repeats = self._clock.now_s, current.queued.step.spans, current.repeats
        for span in spans:
            self._rows[span.row].computed += repeats - 1
        tokens = (_TOKEN,) * repeats
        result = StepResult([tokens if span.samples else () for span in spans])
        timing = StepTiming(current.started_s - self._ended_s, now_s - current.started_s)
        self._current, self._ended_s = None, now_s
        self._on_done(current.queued, result, timing, repeats)
