"""Counts the attention work that a model's sliding windows leave, for the models of a step's cost.

Work is counted as a mean over the layers. So a model's cost for a key or a pair is that of all its
layers, whatever their windows.
"""

from dataclasses import dataclass
from typing import NamedTuple


class WindowShare(NamedTuple):
    """The part of a model's attention that has one size of window."""

    window: int
    read_share: float  # of the KV bytes that all layers read for a key
    flops_share: float  # of the FLOPs that all layers spend on a (query, key) pair


@dataclass(frozen=True)
class Windows:
    """A model's windows. The layers that have no share in them attend to every earlier token."""

    shares: tuple[WindowShare, ...] = ()

    def keys(self, start: int, size: int = 1) -> int:
        """Returns the keys that are read for `size` tokens from position `start`."""
        keys = start + size
        for window, read_share, _ in self.shares:
            keys -= int(read_share * max(start + 1 - window, 0))
        return keys

    def pairs(self, start: int, size: int) -> int:
        """Returns the (query, key) pairs of `size` tokens from position `start`."""
        pairs = _causal_pairs(start, start + size)
        for window, _, flops_share in self.shares:
            outside = _causal_pairs(max(start - window, 0), max(start + size - window, 0))
            pairs -= int(flops_share * outside)
        return pairs


def _causal_pairs(start: int, end: int) -> int:
    return (end - start) * (start + end + 1) // 2


NO_WINDOWS = Windows()
