"""A runner that computes nothing: it lets a step's time pass, and draws token 0.

Most decode steps are just like the one before. So it *repeats* a step until the batch changes,
and reports all the tokens in one result. The scheduler then asks for those tokens' KV in a later
span, which costs nothing, since its time has passed already.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import NamedTuple

from baton.core.request import Request, Token
from baton.engine.step import Span, StepResult, StepTiming
from baton.engine.step_times import StepLoad
from baton_cli.planner.simulation.clock import Clock
from baton_cli.planner.simulation.harness import QueuedStep
from baton_cli.planner.simulation.profile import Profile

BLANK = Token(0)


class Work(NamedTuple):
    """The positions that the device really computes for a span."""

    start: int
    size: int


@dataclass(slots=True)
class _Row:
    request: Request
    told: int = 0  # where its last span ended
    computed: int = 0  # further than that, after repeats

    def take(self, span: Span) -> Work:
        is_ahead = span.start == self.told < self.computed
        work = Work(self.computed, span.samples) if is_ahead else Work(span.start, span.size)
        self.told, self.computed = span.start + span.size, work.start + work.size
        return work


@dataclass(slots=True)
class _Run:
    """The step that is on the device."""

    launch: QueuedStep
    started_s: float
    step_s: float
    times: int


class SimulatedRunner:
    def __init__(
        self,
        clock: Clock,
        profile: Profile,
        waiting: deque[QueuedStep],
        most_repeats: Callable[[int], int],
        done: Callable[[QueuedStep, StepResult, StepTiming, int], None],
    ) -> None:
        """`most_repeats` takes the number of sequences in a step."""
        self._clock = clock
        self._profile = profile
        self._most_repeats = most_repeats
        self._done = done
        self._rows: dict[int, _Row] = {}
        self._waiting = waiting
        self._run: _Run | None = None
        self._ended_s = 0.0

    def start_next(self) -> None:
        if self._waiting and not self._run:
            self._start(self._waiting.popleft())

    def interrupt(self) -> None:
        """The batch has changed, so the repeat that is under way is the last."""
        if run := self._run:
            begun = max(ceil((self._clock.now_s - run.started_s) / run.step_s), 1)
            if begun < run.times:
                self._begin(_Run(run.launch, run.started_s, run.step_s, begun))

    def _start(self, launch: QueuedStep) -> None:
        step, rows = launch.step, self._rows
        for row, request in step.new_sequences:
            rows[row] = _Row(request)
        shares = [rows[span.row].take(span) for span in step.spans]
        times = self._times(step.spans, shares)
        if times > 1:  # contexts grow meanwhile
            shares = [Work(start + times // 2, size) for start, size in shares]
        self._begin(
            _Run(launch, self._clock.now_s, self._profile.predict_s(StepLoad.of(shares)), times)
        )

    def _times(self, spans: tuple[Span, ...], shares: list[Work]) -> int:
        """Up to the step before an answer's last, if the next step has the same batch."""
        if not self._waiting or (following := self._waiting[0].step).new_sequences:
            return 1
        if {span.row for span in following.spans} != {span.row for span in spans}:
            return 1
        times = self._most_repeats(len(spans))
        for span, (start, size) in zip(spans, shares, strict=True):
            request = self._rows[span.row].request
            if size != 1 or not span.samples or start < len(request.token_ids):
                return 1
            times = min(times, request.max_len - start - 2)
        return max(times, 1)

    def _begin(self, run: _Run) -> None:
        self._run = run
        self._clock.at(run.started_s + run.times * run.step_s, partial(self._end, run))

    def _end(self, run: _Run) -> None:
        if run is not self._run:  # it was interrupted
            return
        now_s, spans, drawn = self._clock.now_s, run.launch.step.spans, (BLANK,) * run.times
        for span in spans:
            self._rows[span.row].computed += run.times - 1
        timing = StepTiming(run.started_s - self._ended_s, now_s - run.started_s)
        self._run, self._ended_s = None, now_s
        self._done(
            run.launch, StepResult([drawn if s.samples else () for s in spans]), timing, run.times
        )
