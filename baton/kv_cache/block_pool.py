"""Counts who holds each KV block, and keeps the named ones that nobody holds as a cache."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Reversible

from baton.core.node import BlockCounts

_FREE = b"\x01"


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.free = total
        self._quarantined = 0
        self._holders = [0] * total
        # One byte a block, so that finding a run of free ones is a substring search.
        self._is_free = bytearray(_FREE * total)
        self.by_hash: dict[bytes, int] = {}  # by the hashes of their KV
        self._names: dict[int, bytes] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # the next to go first
        self.touched: set[bytes] = set()  # names that came or went, until a reader clears it
        self.discarded: set[int] = set()  # held blocks that are never to be named again

    @property
    def available(self) -> int:
        return self.free + len(self._cached)

    def counts(self) -> BlockCounts:
        held = self.total - self.available - self._quarantined
        return BlockCounts(self.total, self.free, len(self._cached), held, self._quarantined)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def evict_for(self, count: int) -> list[tuple[int, bytes]]:
        """Frees cached blocks until `count` are free. Returns them, with the names they had."""
        evicted = [self._evict_one() for _ in range(count - self.free)]
        for block, _ in evicted:
            self._set_free(block)
        return evicted

    def take_oldest(self, most: int) -> list[tuple[int, bytes]]:
        """As `evict_for`, but the caller holds the blocks."""
        evicted = [self._evict_one() for _ in range(min(most, len(self._cached)))]
        for block, _ in evicted:
            self._holders[block] = 1
        return evicted

    def allocate(self, count: int) -> list[int]:
        """Takes `count` free blocks: adjacent ones if there are any, since those travel as one."""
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

    def name(self, block: int, name: bytes) -> bool:
        """Lets others find a held block that is full. False if they can find its like already."""
        if name in self.by_hash or block in self._names or block in self.discarded:
            return False
        self.by_hash[name], self._names[block] = block, name
        self.touched.add(name)
        return True

    def discard(self, blocks: Collection[int]) -> list[bytes]:
        """Takes held or cached blocks out of the cache. Returns the names that they had."""
        names = [self._names.pop(block) for block in blocks if block in self._names]
        for name in names:
            del self.by_hash[name]
        self.touched.update(names)
        self.hold(blocks)
        self.discarded.update(blocks)
        self.release(list(blocks))
        return names

    def forget_names(self) -> None:
        for block in self._cached:
            self._set_free(block)
        self.touched.update(self.by_hash)
        for known in (self.by_hash, self._names, self._cached):
            known.clear()

    def count_cached(self, blocks: Iterable[int]) -> int:
        return sum(map(self._cached.__contains__, blocks))

    def hold(self, blocks: Iterable[int]) -> None:
        """Adds a holder to blocks that are held or cached."""
        for block in blocks:
            if not self._holders[block]:
                del self._cached[block]
            self._holders[block] += 1

    def release(self, blocks: Reversible[int]) -> None:
        """The last is the first to be evicted: a block is of no use without those before it."""
        for block in reversed(blocks):
            assert self._holders[block], f"block {block} has no holder"
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._names:
                self._cached[block] = None
            else:
                self._set_free(block)

    def quarantine(self, blocks: Collection[int]) -> None:
        """Holds blocks on behalf of a peer that may still write to them."""
        self.hold(blocks)
        self._quarantined += len(blocks)

    def end_quarantine(self, blocks: tuple[int, ...]) -> None:
        self._quarantined -= len(blocks)
        self.release(blocks)

    def _evict_one(self) -> tuple[int, bytes]:
        block, _ = self._cached.popitem(last=False)
        del self.by_hash[name := self._names.pop(block)]
        self.touched.add(name)
        return block, name

    def _set_free(self, block: int) -> None:
        self.discarded.discard(block)
        self._is_free[block] = True
        self.free += 1
