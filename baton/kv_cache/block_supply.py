"""Takes empty blocks from the pool, and has the tiers save the cached ones that make way."""

from collections.abc import Sequence

from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.tiers.base import KVTier


class BlockSupply:
    """An evicted block is saved after it has been handed out, so its first write has to wait."""

    def __init__(self, pool: BlockPool, tiers: Sequence[KVTier]) -> None:
        self._pool = pool
        self._tiers = tiers
        self.next_step_awaits_swap = False

    def take(self, count: int) -> tuple[list[int], bool]:
        """Returns the blocks, and whether a write to them must wait for the queued swaps."""
        evicted = self._pool.evict_until_free(count)
        blocks, awaits_swap = self._pool.allocate(count), False
        for tier in self._tiers if evicted else ():
            awaits_swap |= tier.save(evicted)
        return blocks, awaits_swap

    def take_for_step(self, count: int) -> list[int]:
        """Returns blocks that the next step may write to."""
        blocks, awaits_swap = self.take(count)
        self.next_step_awaits_swap |= awaits_swap
        return blocks
