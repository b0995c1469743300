"""Chooses where the node that computes a prompt loads the part of its prefix that it lacks."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.core.kv import KVLayout
from baton.core.kv_sources import DEFAULT_LOAD_TIMEOUT_S, PrefixSource
from baton.core.rates import STORE, Rates
from router.placement.nodes import Column, NodeView

# A source with less of the prefix is read first if it is this many times as fast as the next one.
# A smaller difference may be noise, and each further source costs a round trip.
MUCH_FASTER = 2
# A load may take this long, plus this many times what its source's measured rate predicts.
MIN_TIMEOUT_S, TIMEOUT_FACTOR = 2.0, 4


class PeerHits(NamedTuple):
    """The run of one prompt's blocks, from `start` on, that each node could send, by slot."""

    start: int
    ends: Column
    tie_breaks: tuple[Column, ...]  # among equally fast peers; the lowest wins, the last first


class _Peer(NamedTuple):
    name: str
    start: int  # of the blocks to read from it
    end: int
    byte_s: float  # 0 if the reader has measured no peer


class SourceChooser:
    """Lists the peers and the store for a `Submit`, by the rates that the reader has measured."""

    def __init__(self, layout: KVLayout, nodes: Sequence[NodeView | None]) -> None:
        """`nodes` is the group's own list, by slot."""
        self._layout, self._nodes = layout, nodes
        self._block_bytes = layout.block_bytes()
        self.slots_by_name: dict[str, int] = {}  # by incarnation; the group keeps it up to date

    def choose(
        self, reader: NodeView, start: int, num_tokens: int, runs: Sequence[PeerHits]
    ) -> tuple[PrefixSource, ...]:
        """Returns the sources that are worth loading from after block `start`, cheapest first."""
        rates, peers, position = reader.rates, list[_Peer](), start
        for run in runs:
            if run.start == position and (chosen := self._peers(rates, run)):
                peers, position = peers + chosen, chosen[-1].end
        sources = [self._source(rates, peer.name, peer.start, peer.end) for peer in peers]
        if not reader.info.has_kv_store:
            return tuple(sources)
        # Only the node finds out what the store has, so the peers must not count on it.
        store_byte_s = rates.load_s(STORE, 1)
        is_fastest = all(0 < MUCH_FASTER * store_byte_s <= peer.byte_s for peer in peers)
        position = start if is_fastest else position
        end = self._store_end(rates, position, self._layout.reusable_blocks(num_tokens))
        if end > position:
            store = self._source(rates, STORE, position, end)
            sources.insert(0 if is_fastest else len(sources), store)
        return tuple(sources)

    def read_share(self, rates: Rates) -> float | None:
        """Returns a token's time to be read from a peer, over its time to be computed, if known."""
        if not (rates.token_s and (byte_s := _mean_peer_byte_s(rates))):
            return None
        token_bytes = self._block_bytes * len(self._layout.token_groups) / self._layout.block_size
        return token_bytes * byte_s / rates.token_s

    def _peers(self, rates: Rates, hits: PeerHits) -> list[_Peer]:
        """Returns the longest run that is worth reading, after much faster peers with less."""
        byte_s = np.full(len(hits.ends), _mean_peer_byte_s(rates))
        for load in rates.loads:
            if (measured := self.slots_by_name.get(load.source)) is not None:
                byte_s[measured] = 1 / load.bytes_per_s
        slots = np.lexsort((*hits.tie_breaks, byte_s, -hits.ends))
        slots = slots[hits.ends[slots] > hits.start]
        for first in range(len(slots)):
            peers, position = [], hits.start
            for slot in _ever_faster(slots[first:], byte_s)[::-1]:
                node, end = self._nodes[slot], int(hits.ends[slot])
                assert node
                name = node.info.incarnation
                if end > position and self._is_worth_loading(rates, name, position, end):
                    peers.append(_Peer(name, position, end, byte_s[slot]))
                    position = end
            if position == hits.ends[slots[first]]:
                return peers
        return []

    def _store_end(self, rates: Rates, start: int, end: int) -> int:
        """Returns how far to load from the store. A slow one is still good for a short hit."""
        if end <= start or self._is_worth_loading(rates, STORE, start, end):
            return end
        ends = range(start + 1, end)
        return start + bisect_left(
            ends, True, key=lambda each: not self._is_worth_loading(rates, STORE, start, each)
        )

    def _is_worth_loading(self, rates: Rates, name: str, start: int, end: int) -> bool:
        size = self._layout.block_size
        compute_s = rates.compute_s(start * size, end * size)
        return rates.is_worth_loading(name, self._size_bytes(start, end), compute_s)

    def _source(self, rates: Rates, name: str, start: int, end: int) -> PrefixSource:
        load_s = rates.load_s(name, self._size_bytes(start, end))
        timeout_s = MIN_TIMEOUT_S + TIMEOUT_FACTOR * load_s if load_s else DEFAULT_LOAD_TIMEOUT_S
        return PrefixSource(name, end * self._layout.block_size, timeout_s)

    def _size_bytes(self, start: int, end: int) -> int:
        """Returns what a node that can go on from block `start` needs to go on from block `end`."""
        blocks = sum(end - max(kind.first_needed(end), start) for kind in self._layout.token_groups)
        return (blocks + self._layout.state_blocks) * self._block_bytes


def _ever_faster(slots: Column, byte_s: NDArray[np.float64]) -> list[int]:
    """Returns the first slot, the first after it that is much faster, and so on."""
    chosen = []
    while len(slots):
        chosen.append(int(slots[0]))
        slots = slots[MUCH_FASTER * byte_s[slots] < byte_s[slots[0]]]
    return chosen


def _mean_peer_byte_s(rates: Rates) -> float:
    times_s = [1 / load.bytes_per_s for load in rates.loads if load.source != STORE]
    return sum(times_s) / (len(times_s) or 1)
