"""Tracks the blocks of the host tier (`--swap-space`), which keeps evicted KV in host memory."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from baton.core.cache_sources import CacheSource
from baton.core.engine_stats import EngineStats
from baton.core.units import ceil_div
from baton.kv_cache.block_pool import BlockPool, EvictedBlock
from baton.kv_cache.tiers.base import KVTier, Swap

HOST_TIER = "host"
# The spare blocks are saved in this many swaps, so that a load never waits long behind one.
_SAVE_AHEAD_SWAPS = 8


class SwapPolicy(NamedTuple):
    """When the host tier copies blocks."""

    spare_blocks: int = 0  # device blocks to keep free, by saving ahead of need
    min_tokens: int = 0  # a shorter preempted sequence is cheaper to compute again


class HostTier(KVTier):
    """Tracks which blocks are in host memory. Its slots are a second `BlockPool`."""

    source = CacheSource.HOST

    def __init__(
        self, device_pool: BlockPool, num_slots: int, policy: SwapPolicy | None = None
    ) -> None:
        policy = policy or SwapPolicy()
        self.slots = BlockPool(num_slots)
        self._device_pool = device_pool
        self._min_tokens = policy.min_tokens
        self._spare_blocks = min(policy.spare_blocks, num_slots // 4)
        self._save_ahead_blocks = ceil_div(self._spare_blocks, _SAVE_AHEAD_SWAPS)  # in one swap
        self._queued = Swap(HOST_TIER, [], [])
        self._queued_slots: list[int] = []  # of the blocks that were evicted, in that order
        self._in_flight: deque[tuple[Swap, list[int]]] = deque()
        self._loaded_tokens = 0

    @property
    def hashes(self) -> Collection[bytes]:
        return self.slots.by_hash

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight) or self._has_queued_copies

    def is_worth_swapping(self, num_tokens: int) -> bool:
        return self.slots.total > 0 and num_tokens >= self._min_tokens

    def pin(self, hashes: list[bytes]) -> list[int]:
        self.slots.hold(slots := self._slots_of(hashes))
        return slots

    def unpin(self, slots: list[int]) -> None:
        self.slots.release(slots)

    def load(self, slots: list[int], blocks: list[int], num_tokens: int) -> None:
        self._device_pool.hold(blocks)
        self._queued.loads.extend(zip(slots, blocks, strict=True))
        self._loaded_tokens += num_tokens

    def save(self, evicted: list[EvictedBlock]) -> bool:
        """With too few slots, keeps the blocks that were evicted last: the starts of prompts."""
        slots = self.slots
        evicted = evicted[max(len(evicted) - slots.available, 0) :]
        # A block that is here already counts as saved now. Otherwise a prompt's start would be
        # evicted from the tier before its tail.
        slots.hold(slots.by_hash[key] for _, key in evicted if key in slots.by_hash)
        unsaved = [(block, key) for block, key in evicted if key not in slots.by_hash]
        slots.evict_until_free(len(unsaved))
        # Tails are evicted first, so reversing the slots gives adjacent blocks adjacent slots.
        for (block, key), slot in zip(unsaved, slots.allocate(len(unsaved))[::-1], strict=True):
            slots.cache_block(slot, key)
            self._queued.saves.append((block, slot))
        self._device_pool.hold(block for block, _ in unsaved)
        held = self._slots_of([key for _, key in evicted])
        if self._has_queued_copies:
            self._queued_slots += held
        else:
            slots.release(held[::-1])
        return bool(unsaved)

    def save_ahead(self) -> None:
        """Saves the next blocks to be evicted, but only while no other swap uses the link."""
        pool = self._device_pool
        # At least two thirds of the available blocks always stay cached.
        while pool.free < min(self._spare_blocks, pool.available // 3) and not self.is_busy:
            count = min(self._save_ahead_blocks, self._max_spare_blocks - pool.free)
            evicted = pool.evict_and_hold(count)
            self.save(evicted)
            pool.release([block for block, _ in evicted])

    def take_swap(self) -> Swap | None:
        if not self._has_queued_copies:
            return None
        swap = self._queued
        self._in_flight.append((swap, self._queued_slots))
        self._queued, self._queued_slots = Swap(HOST_TIER, [], []), []
        return swap

    def finish_swap(self) -> None:
        (_, saves, loads), saved_slots = self._in_flight.popleft()
        self._device_pool.release([block for block, _ in saves] + [block for _, block in loads])
        self.slots.release([slot for slot, _ in loads] + saved_slots[::-1])

    def discard(self, hashes: list[bytes]) -> None:
        self.slots.discard(self._slots_of([key for key in hashes if key in self.slots.by_hash]))

    def clear(self) -> None:
        self.slots.clear_cache()

    def take_changed_hashes(self) -> set[bytes]:
        return self.slots.take_changed_hashes()

    def add_stats(self, stats: EngineStats) -> None:
        stats.host_blocks = self.slots.counts()
        stats.host_hit_tokens = self._loaded_tokens
        stats.spare_blocks = self._max_spare_blocks

    @property
    def _has_queued_copies(self) -> bool:
        return bool(self._queued.saves or self._queued.loads)

    @property
    def _max_spare_blocks(self) -> int:
        """Saving ahead may overshoot its target by one swap, and frees no more than this."""
        return min(self._spare_blocks + self._save_ahead_blocks, self._device_pool.available // 3)

    def _slots_of(self, hashes: list[bytes]) -> list[int]:
        return [self.slots.by_hash[key] for key in hashes]
