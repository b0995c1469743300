"""Indexes the prompts that each node is generating answers for."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile

from baton.core.messages import KVEvents
from router.placement.cache_index import CacheIndex
from router.placement.nodes import Column

# Only the key of every this many blocks is indexed. A shorter prefix gains nothing from sharing.
STRIDE_BLOCKS = 16


class RunningPrefixes:
    """Counts this router's running requests by prefix and by slot.

    A step reads a prefix once for all the sequences that share it, so a request adds less to a node
    that runs its prefix than to one that only caches it.
    """

    def __init__(self) -> None:
        self._index = CacheIndex()
        self._by_slot: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._totals: Counter[int] = Counter()

    def add(self, slot: int, keys: Sequence[int]) -> None:
        """Counts a request, by the keys of its prompt's blocks, until `remove`."""
        if indexed := _indexed(keys):
            self._index.update(slot, KVEvents(tuple(indexed), ()))
            self._by_slot[slot].update(indexed)
            self._totals.update(indexed)

    def remove(self, slot: int, keys: Sequence[int]) -> None:
        if indexed := _indexed(keys):
            unused = _count_down(self._by_slot[slot], indexed)
            self._index.update(slot, KVEvents((), tuple(unused)))
            _count_down(self._totals, indexed)

    def hits(self, keys: Sequence[int], slots: int) -> Column:
        """Returns, for each slot, the length of the prefix of `keys` that its node runs."""
        return self._index.hits(_indexed(keys), slots) * STRIDE_BLOCKS

    def longest_common(self, keys: Sequence[int], min_requests: int) -> tuple[int, int]:
        """Finds the longest prefix of `keys` that at least this many requests run, on any nodes.

        Returns its length and the number of those requests, or (0, 0).
        """
        counts = (self._totals.get(key, 0) for key in _indexed(keys))
        common = list(takewhile(lambda count: count >= min_requests, counts))
        return (len(common) * STRIDE_BLOCKS, common[-1]) if common else (0, 0)


def _indexed(keys: Sequence[int]) -> Sequence[int]:
    return keys[STRIDE_BLOCKS - 1 :: STRIDE_BLOCKS]


def _count_down(counts: Counter[int], keys: Sequence[int]) -> list[int]:
    """Subtracts 1 for each key. Deletes and returns the keys that reach 0."""
    for key in keys:
        counts[key] -= 1
    unused = [key for key in keys if not counts[key]]
    for key in unused:
        counts.pop(key)
    return unused
