"""Reference-counts KV blocks, and keeps full blocks that nobody holds as an LRU cache."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Reversible
from dataclasses import dataclass, field
from itertools import islice, takewhile

from baton.core.node import BlockCounts

_FREE = b"\x01"
# A copy of what another node keeps is evicted at an age this many times lower than other blocks.
# It does not go at once, since a conversation's next turn would then have to fetch it again.
COPY_AGING = 16

EvictedBlock = tuple[int, bytes]  # a block, and the hash of the KV that is still in it


@dataclass
class PoolJournal:
    """The hashes that a pool has cached and discarded, in order. Its reader empties it."""

    cached: list[bytes] = field(default_factory=list)
    discarded: list[bytes] = field(default_factory=list)


class BlockPool:
    """Hands out block numbers. Every block is free, cached, held or quarantined.

    A block is cached when it has a hash and no holder. It keeps its KV until it is evicted.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.free = total
        self._quarantined = 0
        self._holders = [0] * total
        # One byte per block, so that finding a run of free blocks is a substring search.
        self._is_free = bytearray(_FREE * total)
        self.by_hash: dict[bytes, int] = {}  # held and cached blocks
        self._hashes: dict[int, bytes] = {}
        # In order of eviction, each with the time of its last use.
        self._cached: OrderedDict[int, float] = OrderedDict()
        self._copies: set[int] = set()  # held and cached blocks
        self._cached_copies: OrderedDict[int, float] = OrderedDict()  # these are in `_cached` too
        self._now_s = 0.0
        self._changed_hashes: set[bytes] = set()
        self.discarded: set[int] = set()  # held blocks that must not be cached until they are freed
        self.journal: PoolJournal | None = None

    @property
    def available(self) -> int:
        """The number of blocks that are free or can be evicted."""
        return self.free + len(self._cached)

    @property
    def cache_age_s(self) -> float:
        """The time since the last use of the least recently used block."""
        return self._now_s - next(iter(self._cached.values()), self._now_s)

    def tick(self, elapsed_s: float) -> None:
        self._now_s += elapsed_s

    def counts(self) -> BlockCounts:
        held = self.total - self.available - self._quarantined
        return BlockCounts(self.total, self.free, len(self._cached), held, self._quarantined)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def count_cached(self, blocks: Iterable[int]) -> int:
        """Counts those of `blocks` that nobody holds."""
        return sum(map(self._cached.__contains__, blocks))

    def allocate(self, count: int) -> list[int]:
        """Takes `count` free blocks. Prefers adjacent ones, which are transferred as one piece."""
        assert count <= self.free, f"{count} blocks wanted, {self.free} free"
        self.free -= count
        if (block := self._is_free.find(_FREE * count)) >= 0:
            self._is_free[block : block + count] = bytes(count)
            self._holders[block : block + count] = [1] * count
            return list(range(block, block + count))
        block, blocks = 0, []
        for _ in range(count):
            block = self._is_free.index(_FREE, block)
            self._is_free[block] = False
            self._holders[block] = 1
            blocks.append(block)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        """Adds a holder to each block, which must be held or cached."""
        for block in blocks:
            if not self._holders[block]:
                del self._cached[block]
                if block in self._copies:
                    del self._cached_copies[block]
            self._holders[block] += 1

    def reuse(self, blocks: Collection[int]) -> None:
        """Holds blocks for a prefix hit. Those that were marked as copies no longer are."""
        self.hold(blocks)
        self.unmark_copies(blocks)

    def mark_copies(self, blocks: Iterable[int]) -> None:
        """Has held blocks evicted early once they are cached, since another node keeps their KV."""
        self._copies.update(blocks)

    def unmark_copies(self, blocks: Iterable[int]) -> None:
        """Undoes `mark_copies` for held blocks."""
        if self._copies:
            self._copies.difference_update(blocks)

    def release(self, blocks: Reversible[int]) -> None:
        """Removes a holder from each block. One with no holder left is cached or freed.

        The last block will be evicted first, since a block is useless without those before it.
        """
        for block in reversed(blocks):
            assert self._holders[block], f"block {block} has no holder"
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hashes:
                self._cached[block] = self._now_s
                if block in self._copies:
                    self._cached_copies[block] = self._now_s
            else:
                self._set_free(block)

    def quarantine(self, blocks: Collection[int]) -> None:
        """Holds blocks on behalf of a peer that may still write to them."""
        self.hold(blocks)
        self._quarantined += len(blocks)

    def end_quarantine(self, blocks: tuple[int, ...]) -> None:
        self._quarantined -= len(blocks)
        self.release(blocks)

    def cache_block(self, block: int, block_hash: bytes) -> None:
        """Lets a full, held block be found by its hash, unless another held block has that hash.

        A cached block with that hash is freed. It would be evicted by its own last use, and so
        earlier than the other blocks that have just been computed with this one.
        """
        if block in self._hashes or block in self.discarded:
            return
        if (older := self.by_hash.get(block_hash)) is not None:
            if self.is_held(older):
                return
            del self._cached[older], self._hashes[older]
            self._set_free(older)
        self.by_hash[block_hash], self._hashes[block] = block, block_hash
        self._changed_hashes.add(block_hash)
        if self.journal:
            self.journal.cached.append(block_hash)

    def evict_until_free(self, count: int) -> list[EvictedBlock]:
        """Evicts and frees cached blocks until `count` blocks are free."""
        evicted = self._evict(count - self.free)
        for block, _ in evicted:
            self._set_free(block)
        return evicted

    def evict_and_hold(self, max_count: int) -> list[EvictedBlock]:
        """Evicts up to `max_count` cached blocks. The caller becomes their holder."""
        evicted = self._evict(min(max_count, len(self._cached)))
        for block, _ in evicted:
            self._holders[block] = 1
        return evicted

    def discard(self, blocks: Collection[int]) -> list[bytes]:
        """Removes held or cached blocks from the cache. Returns the hashes that they had."""
        hashes = [self._hashes.pop(block) for block in blocks if block in self._hashes]
        for block_hash in hashes:
            del self.by_hash[block_hash]
        self._changed_hashes.update(hashes)
        if self.journal:
            self.journal.discarded += hashes
        self.hold(blocks)
        self.discarded.update(blocks)
        self.release(list(blocks))
        return hashes

    def discard_hashes(self, hashes: Collection[bytes]) -> None:
        """Discards the blocks that have these hashes. The journal also gets those evicted."""
        if self.journal:
            self.journal.discarded += (each for each in hashes if each not in self.by_hash)
        self.discard({self.by_hash[each] for each in hashes if each in self.by_hash})

    def clear_cache(self) -> None:
        """Forgets every hash, and frees the cached blocks."""
        for block in self._cached:
            self._set_free(block)
        self._changed_hashes.update(self.by_hash)
        for index in (self.by_hash, self._hashes, self._cached):
            index.clear()

    def take_changed_hashes(self) -> set[bytes]:
        """Returns the hashes that were added or removed since the last call."""
        changed, self._changed_hashes = self._changed_hashes, set()
        return changed

    def _evict(self, count: int) -> list[EvictedBlock]:
        """Evicts the copies that are old enough, and then the least recently used blocks."""
        if self._cached_copies and count > 0:
            due_s = self._now_s - self.cache_age_s / COPY_AGING
            due = takewhile(lambda copy: copy[1] <= due_s, self._cached_copies.items())
            for block, _ in reversed(list(islice(due, count))):
                self._cached.move_to_end(block, last=False)
        return [self._evict_first() for _ in range(count)]

    def _evict_first(self) -> EvictedBlock:
        block, _ = self._cached.popitem(last=False)
        if block in self._copies:
            self._forget_copy(block)
        del self.by_hash[block_hash := self._hashes.pop(block)]
        self._changed_hashes.add(block_hash)
        return block, block_hash

    def _forget_copy(self, block: int) -> None:
        self._copies.remove(block)
        self._cached_copies.pop(block, None)

    def _set_free(self, block: int) -> None:
        if block in self._copies:
            self._forget_copy(block)
        self.discarded.discard(block)
        self._is_free[block] = True
        self.free += 1
