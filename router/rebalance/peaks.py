"""Estimates the nodes that a pool needs in its busy times, from its work in equal time slices."""

from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

_SUSTAINED_SLICES = 6
_BISECTIONS = 8


def peak(work: Sequence[float]) -> float:
    """Returns the 90th percentile."""
    return sorted(work)[-1 - len(work) // 10]


def peak_with_queue(work: Sequence[float], wait_slices: float) -> float:
    """Returns the fewest nodes with which work waits at most `wait_slices`, in 90% of the slices.

    A queue evens out bursts, so this is at most `peak(work)`. `work` has the oldest slice first.
    """
    # A sustained level is no burst: it may have begun before these slices, or go on after them.
    starts = range(max(len(work) - _SUSTAINED_SLICES, 0) + 1)
    sustained = max(min(work[start : start + _SUSTAINED_SLICES]) for start in starts)
    high = peak(work)
    low = min(max(fmean(work), sustained), high)
    for _ in range(_BISECTIONS):
        nodes = (low + high) / 2
        excess = [amount - nodes for amount in work]
        _, *queued = accumulate(excess, lambda left, more: max(left + more, 0.0), initial=0.0)
        if peak(queued) <= wait_slices * nodes:
            high = nodes
        else:
            low = nodes
    return high
