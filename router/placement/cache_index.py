"""Indexes which nodes have which blocks cached, on the device or in the host tier."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from baton.core.block_hashes import group_routing_key
from baton.core.kv import KVLayout
from baton.core.messages import KVEvents
from router.placement.nodes import Column, Mask


class CacheIndex:
    """Maps a block's key to the nodes that cache it, as a bit mask with one bit for each slot.

    So a lookup costs the same for any number of nodes.
    """

    def __init__(self) -> None:
        self._reported: dict[int, int] = {}  # in any tier
        self._offloaded: dict[int, int] = {}  # only in the host tier
        self._expected: dict[int, int] = {}  # blocks of prompts that are placed, and not computed

    def update(self, slot: int, events: KVEvents) -> None:
        _set_bit(self._reported, slot, chain(events.added, events.offloaded))
        _clear_bit(self._reported, slot, events.removed)
        if self._offloaded:
            _clear_bit(self._offloaded, slot, chain(events.added, events.removed))
        _set_bit(self._offloaded, slot, events.offloaded)

    def expect(self, slot: int, keys: Iterable[int]) -> None:
        _set_bit(self._expected, slot, keys)

    def stop_expecting(self, slot: int, keys: Iterable[int]) -> None:
        _clear_bit(self._expected, slot, keys)

    def remove_slot(self, slot: int) -> None:
        for index in (self._reported, self._offloaded, self._expected):
            _clear_bit(index, slot, [key for key, nodes in index.items() if nodes >> slot & 1])

    def has_any(self, keys: Iterable[int]) -> bool:
        return not self._reported.keys().isdisjoint(keys)

    def expects_any(self, keys: Iterable[int]) -> bool:
        return not self._expected.keys().isdisjoint(keys)

    def offloaded(self, key: int, slots: int) -> Column:
        """Returns 1 for each slot whose node has this block only in its host tier."""
        column = np.zeros(slots, np.int64)
        _fill(column, self._offloaded.get(key, 0), 1)
        return column

    def hits(self, keys: Sequence[int], slots: int, with_expected: bool = True) -> Column:
        """Returns, for each slot, the length of the prefix of `keys` that its node caches."""
        hits, reported = np.zeros(slots, np.int64), self._reported
        expected = self._expected if with_expected else {}
        matching = (1 << slots) - 1
        for depth, key in enumerate(keys):
            if (remaining := matching & (reported.get(key, 0) | expected.get(key, 0))) != matching:
                _fill(hits, matching ^ remaining, depth)
                if not (matching := remaining):
                    return hits
        _fill(hits, matching, len(keys))
        return hits

    def hits_with_windows(
        self, keys: Sequence[int], limits: Column, layout: KVLayout, with_expected: bool = True
    ) -> Column:
        """Returns each slot's longest prefix, up to its limit, whose windows its node caches.

        As on the node, a missing block moves a prefix's end back to that block. A recurrent state
        is a window of one block.
        """
        kinds = {group: layout.groups[group] for group in layout.reported_groups}
        windows = [(group, kind) for group, kind in kinds.items() if not kind.keeps_all_blocks]
        hits, reported = np.zeros_like(limits), self._reported
        expected = self._expected if with_expected else {}
        by_end = defaultdict(int, {end: _mask(limits == end) for end in set(limits.tolist())})
        while by_end and (end := max(by_end)):
            nodes = by_end.pop(end)
            for group, kind in windows:
                for depth in range(kind.first_needed(end), end):
                    key = keys[depth]
                    having = reported.get(group_routing_key(key, group), 0) | expected.get(key, 0)
                    if lacking := nodes & ~having:
                        by_end[depth] |= lacking
                        if not (nodes := nodes ^ lacking):
                            break
            _fill(hits, nodes, end)
        return hits


def _set_bit(index: dict[int, int], slot: int, keys: Iterable[int]) -> None:
    bit = 1 << slot
    for key in keys:
        index[key] = index.get(key, 0) | bit


def _clear_bit(index: dict[int, int], slot: int, keys: Iterable[int]) -> None:
    others = ~(1 << slot)
    for key in keys:
        if nodes := index.pop(key, 0) & others:
            index[key] = nodes


def _mask(slots: Mask) -> int:
    return int.from_bytes(np.packbits(slots, bitorder="little").tobytes(), "little")


def _fill(column: Column, nodes: int, value: int) -> None:
    """Sets `column[slot] = value` for each slot in the bit mask `nodes`. The column starts as 0."""
    if not value:
        return
    data = np.frombuffer(nodes.to_bytes(len(column) // 8 + 1, "little"), np.uint8)
    column[np.unpackbits(data, count=len(column), bitorder="little").view(bool)] = value
