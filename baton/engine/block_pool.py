"""Counts who holds each KV block."""

from collections.abc import Collection, Iterable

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

    def counts(self) -> BlockCounts:
        held = self.total - self.free - self._quarantined
        return BlockCounts(self.total, self.free, 0, held, self._quarantined)

    def allocate(self, count: int) -> list[int]:
        """Takes `count` free blocks: adjacent ones if there are any, since those travel as one."""
        assert count <= self.free, f"{count} blocks wanted, {self.free} free"
        block = max(self._is_free.find(_FREE * count), 0)
        blocks = []
        for _ in range(count):
            block = self._is_free.index(_FREE, block)
            self._is_free[block] = False
            self._holders[block] = 1
            blocks.append(block)
        self.free -= count
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        """Adds a holder to blocks that already have one."""
        for block in blocks:
            assert self._holders[block], f"block {block} is free"
            self._holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            assert self._holders[block], f"block {block} is free already"
            self._holders[block] -= 1
            if not self._holders[block]:
                self._is_free[block] = True
                self.free += 1

    def quarantine(self, blocks: Collection[int]) -> None:
        """Holds blocks on behalf of a peer that may still write to them."""
        self.hold(blocks)
        self._quarantined += len(blocks)

    def end_quarantine(self, blocks: Collection[int]) -> None:
        self._quarantined -= len(blocks)
        self.release(blocks)
