"""The nodes that a pool needs for its busy times, from its work in slices of equal length."""

from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

_LASTING_SLICES = 6
_BISECTIONS = 8


def peak(work: Sequence[float]) -> float:
    """What it exceeds in a tenth of the slices."""
    return sorted(work)[-1 - len(work) // 10]


def peak_with_queue(work: Sequence[float], wait_slices: float) -> float:
    """The same if work may wait so long, which evens out bursts. `work` has the oldest first."""
    # A level that lasted may have begun before these slices, or go on after them.
    starts = range(max(len(work) - _LASTING_SLICES, 0) + 1)
    lasting = max(min(work[at : at + _LASTING_SLICES]) for at in starts)
    enough = peak(work)
    least = min(max(fmean(work), lasting), enough)
    for _ in range(_BISECTIONS):
        nodes = (least + enough) / 2
        excess = [each - nodes for each in work]
        _, *queued = accumulate(excess, lambda left, more: max(left + more, 0.0), initial=0.0)
        if peak(queued) <= wait_slices * nodes:
            enough = nodes
        else:
            least = nodes
    return enough
