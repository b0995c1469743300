"""Which nodes have which blocks, in either tier. A lookup costs the same however many nodes."""

from collections.abc import Iterable, Sequence

import numpy as np

from router.placement.nodes import Column


class CacheIndex:
    """Each block's key leads to a set of nodes: one bit for each slot."""

    def __init__(self) -> None:
        self._reported: dict[int, int] = {}
        self._expected: dict[int, int] = {}  # from prompts that have been sent and not computed

    def update(self, slot: int, added: Iterable[int], removed: Iterable[int]) -> None:
        _mark(self._reported, slot, added)
        _unmark(self._reported, slot, removed)

    def expect(self, slot: int, keys: Iterable[int]) -> None:
        _mark(self._expected, slot, keys)

    def stop_expecting(self, slot: int, keys: Iterable[int]) -> None:
        _unmark(self._expected, slot, keys)

    def forget(self, slot: int) -> None:
        for index in (self._reported, self._expected):
            _unmark(index, slot, [key for key, nodes in index.items() if nodes >> slot & 1])

    def hits(self, keys: Sequence[int], slots: int) -> Column:
        """For each slot, how many of the keys it has, from the first on."""
        hits, reported, expected = np.zeros(slots, np.int64), self._reported, self._expected
        alive = (1 << slots) - 1
        for depth, key in enumerate(keys):
            if (going_on := alive & (reported.get(key, 0) | expected.get(key, 0))) != alive:
                _fill(hits, alive ^ going_on, depth)
                if not (alive := going_on):
                    return hits
        _fill(hits, alive, len(keys))
        return hits


def _mark(index: dict[int, int], slot: int, keys: Iterable[int]) -> None:
    bit = 1 << slot
    for key in keys:
        index[key] = index.get(key, 0) | bit


def _unmark(index: dict[int, int], slot: int, keys: Iterable[int]) -> None:
    others = ~(1 << slot)
    for key in keys:
        if nodes := index.pop(key, 0) & others:
            index[key] = nodes


def _fill(column: Column, nodes: int, value: int) -> None:
    data = np.frombuffer(nodes.to_bytes(len(column) // 8 + 1, "little"), np.uint8)
    column[np.unpackbits(data, count=len(column), bitorder="little").view(bool)] = value
