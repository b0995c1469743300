"""Goodput: the highest request rate at which 90% of requests meet both latency targets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from http import HTTPStatus
from itertools import count
from math import floor, log

from baton.core.slo import Slo
from baton.core.units import ceil_div
from baton_cli.planner.simulation.outcome import Outcome
from baton_cli.planner.traces import TracedRequest

MOST_MISSED = 0.1
RUNG = 1.02  # the rates that are tried are its powers
_ROUND_REQUESTS = 1000  # at least, in a whole number of laps
_MOST_GROWTH = 0.005  # of the requests under way, as a share of those that came in the round
# A cluster has so long to settle: in rounds, and in the mean times of its answers.
_SETTLING_ROUNDS, _SETTLING_ANSWERS = 4, 10

Play = Callable[[Iterable[TracedRequest]], Iterable[Outcome]]  # a new cluster's `play`, each time
Lap = Callable[[float], Sequence[TracedRequest]]  # requests at a mean rate, in order of arrival


def goodput(play: Play, lap: Lap, slo: Slo, guess_per_s: float) -> float:
    """In requests a second, to within a rung. It is 0 if it is under a hundredth of the guess."""
    return highest_rate(
        lambda rate: sustains(play, lap(rate), rate, slo), guess_per_s, guess_per_s / 100
    )


def at_rate(trace: Sequence[TracedRequest], rate_per_s: float) -> list[TracedRequest]:
    """A lap of the trace, sped up or slowed down."""
    factor = (len(trace) - 1) / rate_per_s / (trace[-1].arrival_s or 1)
    return [
        TracedRequest(r.arrival_s * factor, r.prompt_tokens, r.output_tokens, r.prefix_ids)
        for r in trace
    ]


def highest_rate(
    is_sustained: Callable[[float], bool], guess_per_s: float, least_per_s: float, rungs: int = 1
) -> float:
    """A rung that is sustained while one at most `rungs` above it is not. 0 if the least fails."""
    lowest, stride = rung_of(least_per_s), max(rungs, 2)
    rung = max(rung_of(guess_per_s), lowest)
    passed: int | None = None
    failed: int | None = None
    while passed is None or failed is None or failed - passed > rungs:
        if is_sustained(RUNG**rung):
            passed = rung
        elif rung == lowest:
            return 0.0
        else:
            failed = rung
        if passed is None:
            rung = max(rung - stride, lowest)
        else:
            rung = passed + stride if failed is None else (passed + failed + 1) // 2
        stride *= 2
    return RUNG**passed


def rung_of(rate_per_s: float) -> int:
    return floor(log(rate_per_s, RUNG) + 1e-9)


def sustains(play: Play, lap: Sequence[TracedRequest], rate_per_s: float, slo: Slo) -> bool:
    """Plays lap after lap, until a round ends as many requests as it brings, or misses too many.

    A cluster that starts empty looks better than it is, and a backlog takes time to show in the
    latencies. So no round counts in which requests piled up, whatever their times were.
    """
    lap_s, laps = len(lap) / rate_per_s, ceil_div(_ROUND_REQUESTS, len(lap))
    requests, round_s = laps * len(lap), laps * lap_s
    rounds, ended, missed, answers_s = 1, 0, 0, 0.0
    # Of the first round it plays only the end: as long as a request can take within the targets.
    longest_s = slo.ttft_s + slo.tpot_s * max(request.output_tokens for request in lap)
    skipped_s = max(round_s - longest_s, 0.0)
    for outcome in play(lap_after_lap(lap, lap_s, skipped_s)):
        while outcome.ended_s + skipped_s > rounds * round_s:
            if ended >= (1 - _MOST_GROWTH) * requests:
                return missed <= MOST_MISSED * ended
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
        if missed > MOST_MISSED * requests:
            return False
    raise AssertionError("the laps have no end")


def lap_after_lap(
    lap: Sequence[TracedRequest], lap_s: float, skipped_s: float = 0.0
) -> Iterator[TracedRequest]:
    """Each has prefixes of its own, or it would find the last one's in the caches."""
    ids = [each for request in lap for each in request.prefix_ids] or [0]
    spread = max(ids) - min(ids) + 1
    for number in count():
        delay_s, shift = number * lap_s - skipped_s, number * spread
        for r in lap:
            if (arrival_s := r.arrival_s + delay_s) >= 0:
                fresh = r.prefix_ids and tuple([each + shift for each in r.prefix_ids])
                yield TracedRequest(arrival_s, r.prompt_tokens, r.output_tokens, fresh)
