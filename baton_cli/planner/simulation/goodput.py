"""Searches for goodput: the highest rate at which 90% of requests meet both latency targets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from http import HTTPStatus
from itertools import count
from math import floor, log

from baton.core.slo import Slo
from baton.core.units import ceil_div
from baton_cli.planner.simulation.outcome import SimulatedOutcome
from baton_cli.planner.traces import TracedRequest

MAX_MISS_SHARE = 0.1
RATE_STEP = 1.02  # the rates that are tried are powers of this
_MIN_ROUND_REQUESTS = 1000  # a round is a whole number of repeats of the trace
_MAX_BACKLOG_GROWTH = 0.005  # in a round, as a share of the round's requests
# A backlog may grow for this many rounds, or this many mean answer times if that is longer.
_SETTLING_ROUNDS, _SETTLING_ANSWERS = 4, 10

# Plays the requests on a new cluster at each call.
PlayTrace = Callable[[Iterable[TracedRequest]], Iterable[SimulatedOutcome]]
TraceAtRate = Callable[[float], Sequence[TracedRequest]]  # takes the mean request rate


def goodput(play: PlayTrace, trace_at: TraceAtRate, slo: Slo, guess_per_s: float) -> float:
    """Returns requests a second, to one rate step; 0 if under a hundredth of the guess."""
    return highest_rate(
        lambda rate: sustains(play, trace_at(rate), rate, slo), guess_per_s, guess_per_s / 100
    )


def at_rate(trace: Sequence[TracedRequest], rate_per_s: float) -> list[TracedRequest]:
    """Returns the trace, sped up or slowed down to this mean rate."""
    factor = (len(trace) - 1) / rate_per_s / (trace[-1].arrival_s or 1)
    return [
        TracedRequest(r.arrival_s * factor, r.prompt_tokens, r.output_tokens, r.prefix_ids)
        for r in trace
    ]


def highest_rate(
    is_sustained: Callable[[float], bool],
    guess_per_s: float,
    min_per_s: float,
    precision_steps: int = 1,
) -> float:
    """Returns a sustained rate that is at most `precision_steps` below one that is not.

    It gallops from the guess and then bisects. Returns 0 if `min_per_s` is not sustained.
    """
    lowest, stride = rate_step_of(min_per_s), max(precision_steps, 2)
    step = max(rate_step_of(guess_per_s), lowest)
    passed: int | None = None
    failed: int | None = None
    while passed is None or failed is None or failed - passed > precision_steps:
        if is_sustained(RATE_STEP**step):
            passed = step
        elif step == lowest:
            return 0.0
        else:
            failed = step
        if passed is None:
            step = max(step - stride, lowest)
        else:
            step = passed + stride if failed is None else (passed + failed + 1) // 2
        stride *= 2
    return RATE_STEP**passed


def rate_step_of(rate_per_s: float) -> int:
    """Returns the exponent of the highest rate step that is not above this rate."""
    return floor(log(rate_per_s, RATE_STEP) + 1e-9)


def sustains(play: PlayTrace, trace: Sequence[TracedRequest], rate_per_s: float, slo: Slo) -> bool:
    """Returns whether a cluster meets the targets at this rate, in its steady state.

    A cluster that starts empty looks better than it is, and a backlog takes time to show in the
    latencies. So the trace is repeated in rounds, and a round passes only if the backlog did not
    grow during it.
    """
    period_s, repeats = len(trace) / rate_per_s, ceil_div(_MIN_ROUND_REQUESTS, len(trace))
    requests, round_s = repeats * len(trace), repeats * period_s
    rounds, ended, missed, answers_s = 1, 0, 0, 0.0
    # The first round only warms up, so skip all but the longest time that a request may take.
    longest_s = slo.ttft_s + slo.tpot_s * max(request.output_tokens for request in trace)
    skipped_s = max(round_s - longest_s, 0.0)
    for outcome in play(repeat_trace(trace, period_s, skipped_s)):
        while outcome.ended_s + skipped_s > rounds * round_s:
            if ended >= (1 - _MAX_BACKLOG_GROWTH) * requests:
                return missed <= MAX_MISS_SHARE * ended
            is_overdue = ended and rounds * round_s > _SETTLING_ANSWERS * answers_s / ended
            if is_overdue and rounds >= _SETTLING_ROUNDS:
                return False
            rounds, ended, missed, answers_s = rounds + 1, 0, 0, 0.0
        ended += 1
        if not outcome.error:
            answers_s += outcome.ended_s - outcome.first_token_s
            missed += not slo.is_met(outcome.ttft_s, outcome.tpot_s)
        elif outcome.error.status == HTTPStatus.BAD_REQUEST:  # too long, at any rate
            missed += 1
        else:
            return False
        if missed > MAX_MISS_SHARE * requests:
            return False
    raise AssertionError("the repeated trace has no end")


def repeat_trace(
    trace: Sequence[TracedRequest], period_s: float, skipped_s: float = 0.0
) -> Iterator[TracedRequest]:
    """Repeats the trace without end. Each repeat has new prefix ids, so that it misses caches."""
    ids = [each for request in trace for each in request.prefix_ids] or [0]
    spread = max(ids) - min(ids) + 1
    for number in count():
        delay_s, shift = number * period_s - skipped_s, number * spread
        for r in trace:
            if (arrival_s := r.arrival_s + delay_s) >= 0:
                fresh = r.prefix_ids and tuple([each + shift for each in r.prefix_ids])
                yield TracedRequest(arrival_s, r.prompt_tokens, r.output_tokens, fresh)
