"""Decides how much of a prompt a step can take, and still give each stream its token in time."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from math import inf
from statistics import median_low
from typing import Self

from baton.core.node import PrefillHeadroom
from baton.core.slo import Slo
from baton.engine.step import SHORT_SPAN, Span, Step, StepTiming
from baton.engine.step_times import WINDOW_STEPS, StepLoad, StepTimes

MIN_CHUNK_TOKENS = SHORT_SPAN + 1  # of prompts in a step, whatever the target
USABLE_SHARE = 0.97  # of the target. The rest is for the way to the client
_LATE_SHARE = 0.005  # of the steps with prompts, which may outlast their margin
_FIRST_MARGIN, _MOST_MARGIN = 1.25, 1.5
_FIRST_STEPS = 32  # with streams and prompts, whose errors say little of those to come
_WAITS = 9  # between steps, whose median is the usual one
_STALL_SHARE = 1 / 3  # of a step's time. Smaller steps would not make up for a longer wait
_FIT_STEPS = 32  # between two fits, while the predictions hold
_FIT_ERROR = 0.02  # of a step with prompts or the one after, beyond which they do not
_STALE_STEPS = 4096  # without prompts, after which routers get no estimate
_FAR = 1 << 20  # a position at which attention outweighs all else


def step_time_limit_s(target_s: float, streams_s: float, margin: float = 1.0) -> float:
    """For a step whose streams alone take `streams_s`. What they miss by, prompts get as well."""
    return max(USABLE_SHARE * target_s / margin, 2 * streams_s - target_s)


class ChunkSizer:
    """Steps run back to back, so the gap between a stream's tokens is the time of one step."""

    def __init__(self, target_s: float, token_budget: int, paddings: Sequence[int] = ()) -> None:
        self._target_s = target_s
        self._token_budget = token_budget
        self._times = StepTimes(paddings)
        self._recent = deque[StepLoad](maxlen=WINDOW_STEPS)  # of the steps with streams and prompts
        self._overruns = deque[float](maxlen=2 * WINDOW_STEPS)  # their times, over the predicted
        self._margin = _FIRST_MARGIN
        self._waits_s = deque[float](maxlen=_WAITS)
        # Two steps are sized before either is measured, so neither may go far past what has been.
        self._most_tokens = self._most_pairs = 0
        self._streams = StepLoad()  # of the last step
        self._steps = self._quiet_steps = 0
        self._has_seen_prompts = False

    @classmethod
    def of(cls, slo: Slo | None, token_budget: int, paddings: Sequence[int] = ()) -> Self | None:
        return cls(slo.tpot_s, token_budget, paddings) if slo and slo.tpot_s < inf else None

    def cut(self, spans: Sequence[Span], start: int, size: int) -> int:
        """How many of these prompt tokens can join the spans that a step has so far."""
        load, streams = StepLoad.of(spans), StepLoad.of(span for span in spans if span.size == 1)
        limit_s = step_time_limit_s(self._target_s, self._times.predict_s(streams), self._margin)

        def is_too_many(tokens: int) -> bool:
            more = load.plus(start, tokens)
            return (
                more.tokens - streams.tokens > self._most_tokens
                or more.pairs > self._most_pairs
                or self._times.predict_s(more) > limit_s
            )

        if not is_too_many(size):
            return size
        too_many = MIN_CHUNK_TOKENS + bisect_left(
            range(MIN_CHUNK_TOKENS, size), True, key=is_too_many
        )
        if too_many > MIN_CHUNK_TOKENS:
            return too_many - 1
        return 0 if load.pairs else min(size, MIN_CHUNK_TOKENS)

    def learn(self, step: Step, timing: StepTiming) -> None:
        # Streams also wait between steps. But before a join the node may have had no work.
        self._waits_s.append(
            wait_s := 0.0 if step.new_sequences else min(timing.idle_s, timing.busy_s)
        )
        time_s = timing.busy_s + median_low(self._waits_s)
        self._streams = StepLoad.of(span for span in step.spans if span.size == 1)
        if (
            time_s <= 0 or step.encoder_inputs
        ):  # no count of tokens foretells the vision encoder's time
            return
        load = self._streams if self._streams.spans == len(step.spans) else StepLoad.of(step.spans)
        self._times.note(load, time_s)
        self._steps += 1
        self._quiet_steps = 0 if load.pairs else self._quiet_steps + 1
        self._has_seen_prompts |= load.pairs > 0
        predicted_s = self._times.predict_s(load)
        if load.pairs and self._streams.spans:
            is_stall = wait_s > _STALL_SHARE * timing.busy_s
            self._learn_of_sizing(load, time_s if is_stall else timing.busy_s + wait_s, predicted_s)
        is_off = self._quiet_steps <= 1 and abs(predicted_s / time_s - 1) > _FIT_ERROR
        if is_off or self._steps % _FIT_STEPS == 0:  # a fit holds up the step's tokens
            self._times.fit()

    def slack(self, is_decoding: bool) -> PrefillHeadroom | None:
        """None if it has not computed a prompt of late, and its streams leave time for one."""
        predict_s, streams = self._times.predict_s, self._streams if is_decoding else StepLoad()
        limit_s = step_time_limit_s(self._target_s, 0.0, self._margin)
        if (spare_s := limit_s - predict_s(streams)) <= 0:
            return PrefillHeadroom(0, 0)
        if not self._has_seen_prompts or self._quiet_steps > _STALE_STEPS:
            return None
        sizes = range(1, self._token_budget - streams.tokens + 1)
        tokens = bisect_left(sizes, True, key=lambda n: predict_s(streams.plus(0, n)) > limit_s)
        near, far = (streams.plus(start, max(tokens, 1)) for start in (0, _FAR))
        pair_s = (predict_s(far) - predict_s(near)) / (far.pairs - near.pairs)
        return PrefillHeadroom(tokens, int(spare_s / max(pair_s, spare_s / _FAR**2)))

    def _learn_of_sizing(self, load: StepLoad, time_s: float, predicted_s: float) -> None:
        if len(self._recent) >= _FIRST_STEPS and predicted_s:
            self._overruns.append(time_s / predicted_s)
            overrun = sorted(self._overruns)[-1 - int(_LATE_SHARE * len(self._overruns))]
            self._margin = min(max(overrun, 1.0), _MOST_MARGIN)
        self._recent.append(load)
        self._most_tokens = 2 * max(each.tokens - each.spans + 1 for each in self._recent)
        self._most_pairs = 4 * max(each.pairs for each in self._recent)
