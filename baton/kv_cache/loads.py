"""Sets blocks aside for KV that comes from outside the node, and caches them once they are full."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from baton.core.kv import KVLayout
from baton.core.kv_sources import WantedPrefix
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.block_supply import BlockSupply
from baton.kv_cache.block_table import CacheableSequence
from baton.kv_cache.prefix_cache import PrefixCache


class LoadPlan(NamedTuple):
    """What a sequence lacks of a prefix."""

    wanted: WantedPrefix
    keys: list[bytes]  # of all that it lacks
    present: list[int]  # the blocks beyond its hit that the device has, and that are not wanted


class LoadBlocks(NamedTuple):
    """The blocks that a load holds."""

    targets: tuple[int, ...]
    present: list[int]


class LoadPlanner:
    """The part of `KVCacheManager` for loads. A load fills the prefix cache, and no block table.

    It borrows the empty blocks that a sequence has reserved, so it takes little further room. That
    sequence must then be given blocks anew, by `reserve_again`, before it gets a step.
    """

    def __init__(
        self, layout: KVLayout, pool: BlockPool, supply: BlockSupply, prefix_cache: PrefixCache
    ) -> None:
        self._layout = layout
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._supply = supply

    def plan(self, sequence: CacheableSequence, num_tokens: int) -> LoadPlan | None:
        """Returns what a sequence that has had no step lacks of its first tokens, if anything."""
        layout, cache = self._layout, self._prefix_cache
        hashes = cache.matchable_hashes(sequence)[: num_tokens // layout.block_size]
        start, end = sequence.block_table.num_hashed_blocks, len(hashes)
        if end <= start:
            return None
        first_blocks, present = [start] * len(layout.groups), list[int]()
        for group, kind in enumerate(layout.token_groups):
            if kind.keeps_all_blocks:  # these are of use wherever the source's prefix ends
                keys = cache.run_on_device(sequence, group, start)[: end - start]
                first_blocks[group] += len(keys)
                present += map(self._pool.by_hash.__getitem__, keys)
        wanted = WantedPrefix(tuple(hashes), tuple(first_blocks))
        keys = list(chain.from_iterable(cache.prefix_keys.keys(wanted, end)))
        if all(map(self._pool.by_hash.__contains__, keys)):
            return None
        return LoadPlan(wanted, keys, present)

    def hold(self, sequence: CacheableSequence, plan: LoadPlan) -> LoadBlocks | None:
        """Holds an empty block for each key of the plan, or none if too few are available.

        They may be written to once the swaps that are queued by then have finished.
        """
        table, pool = sequence.block_table, self._pool
        empty = [own.blocks[table.num_hashed_blocks :] for own in table.groups]
        empty += [table.state.own, table.state.log] if table.state else ()
        borrowed = list(chain.from_iterable(empty))[: len(plan.keys)]
        num_new = len(plan.keys) - len(borrowed)  # a window may be longer than a chunk
        if num_new + pool.count_cached(plan.present) > pool.available:
            return None
        pool.hold(borrowed + plan.present)
        new, _ = self._supply.take(num_new)
        return LoadBlocks((*borrowed, *new), plan.present)

    def finish(self, wanted: WantedPrefix, blocks: LoadBlocks, keys: Sequence[bytes]) -> int:
        """Caches the targets that have a key, and releases all blocks.

        Returns the tokens of the wanted prefix that the device now has.
        """
        pool = self._pool
        for block, key in zip(blocks.targets, keys, strict=False):
            if key:
                pool.cache_block(block, key)
        pool.release([*blocks.present, *blocks.targets])
        end = self._prefix_cache.prefix_keys.longest_hit(wanted, pool.by_hash.__contains__)
        return end * self._layout.block_size
