"""Measures how fast a node computes prompts and loads KV, and tells its routers."""

from collections import defaultdict, deque
from functools import partial
from typing import NamedTuple

from baton.core.messages import Subscribe
from baton.core.rates import LoadRate, Rates
from baton.core.windows import NO_WINDOWS
from baton.engine.step import SHORT_SPAN
from baton.node.event_bus import Effects, EventBus
from baton.node.events import Send, StepDone, Tick
from baton.node.internal_events import Broadcast, LoadTimed

RECENT_LOADS = 8  # of each source
# A source that was too slow gets no loads, so it is tried again once its last one is this old.
FORGET_AFTER_S = 60.0
_DECAY = 31 / 32  # of the earlier steps' weight in the fit, with each new step
# Steps that are so alike cannot tell the cost of a token from that of its attention.
_MAX_CORRELATION = 0.999


class _Load(NamedTuple):
    ended_s: float
    size_bytes: int
    bytes_per_s: float


class _PrefillFit:
    """Fits time = token_s * tokens + pair_s * pairs to recent steps, by least squares."""

    def __init__(self) -> None:
        self._sums = [0.0] * 5

    def record(self, tokens: int, pairs: int, time_s: float) -> None:
        terms = tokens * tokens, tokens * pairs, pairs * pairs, tokens * time_s, pairs * time_s
        self._sums = [_DECAY * total + term for total, term in zip(self._sums, terms, strict=True)]

    def solve(self) -> tuple[float, float]:
        """Returns `token_s` and `pair_s`. If the steps do not show the second, it is 0."""
        tokens_2, tokens_pairs, pairs_2, tokens_time, pairs_time = self._sums
        if tokens_pairs**2 < _MAX_CORRELATION**2 * tokens_2 * pairs_2:
            determinant = tokens_2 * pairs_2 - tokens_pairs**2
            token_s = (tokens_time * pairs_2 - pairs_time * tokens_pairs) / determinant
            pair_s = (pairs_time * tokens_2 - tokens_time * tokens_pairs) / determinant
            if token_s > 0 and pair_s > 0:
                return token_s, pair_s
        return tokens_time / (tokens_2 or 1), 0.0


class RateMeter:
    """Turns the times of steps and of loads into `Rates`, and sends any change at the next tick."""

    def __init__(self) -> None:
        self._prefill = _PrefillFit()
        self._loads = defaultdict[str, deque[_Load]](partial(deque, maxlen=RECENT_LOADS))
        self._now_s = 0.0
        self._reported = Rates()

    def register(self, bus: EventBus) -> None:
        bus.on_event(StepDone, self._on_step_done)
        bus.on_event(LoadTimed, self._on_load_timed)
        bus.on_event(Tick, self._on_tick)
        bus.on_message(Subscribe, self._on_subscribe)

    def _on_step_done(self, done: StepDone) -> None:
        spans = done.step.spans  # the short ones come first
        if spans and spans[-1].size > SHORT_SPAN and not done.step.awaits_swap:
            chunks = (span for span in spans if span.size > SHORT_SPAN)
            pairs = sum(NO_WINDOWS.pairs(span.start, span.size) for span in chunks)
            self._prefill.record(sum(span.size for span in spans), pairs, done.timing.busy_s)

    def _on_load_timed(self, load: LoadTimed) -> None:
        if load.size_bytes and load.time_s > 0:
            bytes_per_s = load.size_bytes / load.time_s
            self._loads[load.source].append(_Load(self._now_s, load.size_bytes, bytes_per_s))

    def _on_tick(self, tick: Tick) -> Effects:
        self._now_s += tick.elapsed_s
        load_rates = []
        for source, loads in list(self._loads.items()):
            if self._now_s - loads[-1].ended_s >= FORGET_AFTER_S:
                del self._loads[source]
            else:
                best = max(load.bytes_per_s for load in loads)
                load_rates.append(LoadRate(source, best, max(load.size_bytes for load in loads)))
        rates = Rates(*self._prefill.solve(), tuple(load_rates))
        if rates != self._reported:
            self._reported = rates
            yield Broadcast(rates)

    def _on_subscribe(self, router: str, _: Subscribe) -> Effects:
        if self._reported != Rates():
            yield Send(router, self._reported)
