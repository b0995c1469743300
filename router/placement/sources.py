"""Chooses where the node that computes a prompt loads the part of its prefix that it lacks."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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
    """How much of one prompt each node could send to another, by slot."""

    blocks: Column  # the length of its prefix
    tie_breaks: tuple[Column, ...]  # among equally fast peers; the lowest wins, the last first


class _Peer(NamedTuple):
    name: str
    end: int  # of its prefix, in blocks
    byte_s: float  # 0 if the reader has measured no peer


class SourceChooser:
    """Lists the peers and the store for a `Submit`, by the rates that the reader has measured."""

    def __init__(self, layout: KVLayout, nodes: Sequence[NodeView | None]) -> None:
        """`nodes` is the group's own list, by slot."""
        self._layout, self._nodes = layout, nodes
        self._block_bytes = layout.block_bytes()
        self.slots_by_name: dict[str, int] = {}  # by incarnation; the group keeps it up to date

    def choose(
        self, reader: NodeView, start: int, num_tokens: int, hits: PeerHits | None
    ) -> tuple[PrefixSource, ...]:
        """Returns the sources that are worth loading from after block `start`, cheapest first."""
        rates, sources = reader.rates, []
        peers, position = self._peers(rates, start, hits) if hits else [], start
        for name, end, _ in peers:
            if self._is_worth_loading(rates, name, position, end):
                sources.append(self._source(rates, name, position, end))
                position = end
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

    def _peers(self, rates: Rates, start: int, hits: PeerHits) -> list[_Peer]:
        """Returns a peer with the longest prefix, preceded by much faster ones that have less."""
        byte_s = np.full(len(hits.blocks), _mean_peer_byte_s(rates))
        for load in rates.loads:
            if (measured := self.slots_by_name.get(load.source)) is not None:
                byte_s[measured] = 1 / load.bytes_per_s
        slots = np.lexsort((*hits.tie_breaks, byte_s, -hits.blocks))
        slots, peers = slots[hits.blocks[slots] > start], []
        while len(slots):
            node = self._nodes[slot := slots[0]]
            assert node
            peers.append(_Peer(node.info.incarnation, int(hits.blocks[slot]), byte_s[slot]))
            slots = slots[MUCH_FASTER * byte_s[slots] < byte_s[slot]]
        return peers[::-1]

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


def _mean_peer_byte_s(rates: Rates) -> float:
    times_s = [1 / load.bytes_per_s for load in rates.loads if load.source != STORE]
    return sum(times_s) / (len(times_s) or 1)
