"""Finds the blocks that a sequence can start from, on the device or in host memory."""

from itertools import takewhile
from typing import NamedTuple

from baton.core.block_hashes import BlockHashes, routing_keys
from baton.core.kv import Fingerprint
from baton.core.messages import KVEvents
from baton.engine.sequence import Sequence
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.tiers.host import SwapPolicy, Swaps


class Found(NamedTuple):
    blocks: list[int]
    filled: int  # how many of them, from the first, hold the sequence's KV


class PrefixCache:
    def __init__(
        self,
        fingerprint: Fingerprint,
        blocks: int,
        host_blocks: int = 0,
        shares: bool = True,
        policy: SwapPolicy | None = None,
    ) -> None:
        """Unless it `shares`, it only keeps preempted sequences, for their own return."""
        self.fingerprint = fingerprint
        self.pool, self.host = BlockPool(blocks), BlockPool(host_blocks)
        spare_blocks, self._shortest_swap = policy or SwapPolicy()
        self.swaps = Swaps(self.pool, self.host, spare_blocks)
        self._shares = shares
        self._block_size = fingerprint.layout.block_size
        self.hit_tokens = self.host_hit_tokens = 0

    def take(self, sequence: Sequence, count: int, for_a_peer: bool = False) -> Found | None:
        """Holds `count` blocks for a sequence, or none.

        A peer that writes the rest has to compute the host tier's blocks anyway. It sends them
        beside the steps, whereas loading them would hold up every stream here.
        """
        pool, host, names = self.pool, self.host, self._candidates(sequence, 0)
        start = [pool.by_hash[name] for name in takewhile(pool.by_hash.__contains__, names)]
        may_load = not for_a_peer and (not sequence.preemptions or self._pays_to_swap(sequence))
        rest = names[len(start) :] if may_load else []
        later = list(takewhile(lambda name: name in host.by_hash or name in pool.by_hash, rest))
        present = start + [pool.by_hash[name] for name in later if name in pool.by_hash]
        absent = [name for name in later if name not in pool.by_hash]
        if count - len(present) + pool.count_cached(present) > pool.available:
            return None

        slots = [host.by_hash[name] for name in absent]
        pool.hold(present)
        host.hold(slots)
        fresh = self.allocate(count - len(present), for_a_peer)
        if absent:
            for block, name in zip(fresh, absent, strict=False):
                pool.name(block, name)
            self.swaps.load(slots, fresh[: len(slots)])
        if not for_a_peer:
            self.hit_tokens += len(present) * self._block_size
            self.host_hit_tokens += len(absent) * self._block_size
        filled = start + [pool.by_hash[name] for name in later]
        return Found(filled + fresh[len(absent) :], len(filled))

    def allocate(self, count: int, for_a_peer: bool = False) -> list[int]:
        """What is evicted for a peer is dropped: no hand-off would load it, and this would wait."""
        if not for_a_peer:
            return self.swaps.allocate(count)
        self.pool.evict_for(count + self.swaps.spare_among(self.pool.available - count))
        return self.pool.allocate(count)

    def catch_up(self, sequence: Sequence) -> None:
        """Skips the blocks that another sequence has filled since this one got its own."""
        first, inside = divmod(sequence.num_computed_tokens, self._block_size)
        if inside:
            return
        for index, name in enumerate(self._candidates(sequence, first), first):
            if (block := self.pool.by_hash.get(name)) is None:
                return
            self.pool.hold([block])
            self.pool.release([sequence.blocks[index]])
            sequence.blocks[index] = block
            sequence.blocks_told = min(sequence.blocks_told, index)
            sequence.take_up(sequence.num_computed_tokens + self._block_size)
            self.hit_tokens += self._block_size

    def publish(self, sequence: Sequence, is_preempted: bool = False) -> None:
        """Names the blocks that launched steps leave full: whoever reads them comes no sooner."""
        full = min(sequence.num_computed_tokens, len(sequence.token_ids)) // self._block_size
        is_kept = self._shares or (is_preempted and self._pays_to_swap(sequence))
        if is_kept and full > sequence.blocks_named:
            blocks = range(sequence.blocks_named, full)
            for index, name in zip(blocks, self._hashes(sequence, blocks), strict=True):
                self.pool.name(sequence.blocks[index], name)
            sequence.blocks_named = full

    def discard(self, sequence: Sequence) -> None:
        """Takes all of a sequence's blocks out of both tiers, since any of them may hold NaN."""
        names = self.pool.discard(sequence.blocks)
        self.host.discard([self.host.by_hash[name] for name in names if name in self.host.by_hash])

    def reset(self) -> None:
        self.pool.forget_names()
        self.host.forget_names()

    def contents(self) -> KVEvents:
        return KVEvents(
            routing_keys({*self.pool.by_hash, *self.host.by_hash} if self._shares else ()), ()
        )

    def take_news(self) -> KVEvents | None:
        pool, host = self.pool, self.host
        if not (pool.touched or host.touched):
            return None
        touched, pool.touched, host.touched = pool.touched | host.touched, set(), set()
        gone = touched.difference(pool.by_hash).difference(host.by_hash)
        return KVEvents(routing_keys(touched - gone), routing_keys(gone)) if self._shares else None

    def _pays_to_swap(self, sequence: Sequence) -> bool:
        return self.host.total > 0 and len(sequence.token_ids) >= self._shortest_swap

    def _candidates(self, sequence: Sequence, first: int) -> list[bytes]:
        """The last token is always computed, since the next one is drawn from it."""
        if not sequence.may_skip or not (self._shares or sequence.preemptions):
            return []
        return self._hashes(
            sequence, range(first, (len(sequence.token_ids) - 1) // self._block_size)
        )

    def _hashes(self, sequence: Sequence, blocks: range) -> list[bytes]:
        sequence.hashes = sequence.hashes or BlockHashes(self.fingerprint, sequence.request)
        return sequence.hashes.for_blocks(sequence.token_ids, blocks)
