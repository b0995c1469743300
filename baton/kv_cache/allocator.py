"""Reserves all the blocks that a sequence needs to start or to resume, or none of them."""

from itertools import chain, islice
from typing import NamedTuple

from baton.core.kv import KVLayout
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.block_supply import BlockSupply
from baton.kv_cache.block_table import NO_BLOCK, CacheableSequence, GroupTable, StateTable
from baton.kv_cache.prefix_cache import PrefixCache, PrefixMatch
from baton.kv_cache.states import StateKeeper


class Allocation(NamedTuple):
    """Blocks that are held for a sequence, and are not in its block table yet."""

    groups: tuple[GroupTable, ...]
    first_blocks: tuple[int, ...]  # of each group: the first that the prefix cache did not supply
    num_token_blocks: int  # leading blocks that its present tokens take; the rest are for growth
    state: StateTable | None
    awaits_swap: bool = False  # queued swaps have yet to save what some of them held before


class Allocator:
    """The part of `KVCacheManager` that makes allocations, with what the prefix cache supplies."""

    def __init__(
        self,
        layout: KVLayout,
        pool: BlockPool,
        supply: BlockSupply,
        prefix_cache: PrefixCache,
        states: StateKeeper,
    ) -> None:
        self._layout = layout
        self._pool = pool
        self._supply = supply
        self._prefix_cache = prefix_cache
        self._states = states
        self._block_size = layout.block_size
        self.hit_tokens = 0  # that the device has supplied

    def with_prefix(
        self, sequence: CacheableSequence, length: int, chunk_tokens: int
    ) -> Allocation | None:
        """Holds the blocks for tables of `length`, or none. A prefix hit supplies the first."""
        pool, cache = self._pool, self._prefix_cache
        match = cache.match(sequence, 0, use_tiers=True)
        end, tier = match.num_blocks, match.tier
        ranges = self._ranges_to_reserve(end, length, chunk_tokens)
        keys = [cache.keys(sequence, i, range(each.start, end)) for i, each in enumerate(ranges)]
        state_keys = cache.state_keys(sequence, end)
        hits = list(chain(*keys, state_keys))
        on_device = [pool.by_hash[key] for key in hits if key in pool.by_hash]
        to_load = [key for key in hits if key not in pool.by_hash] if tier else []
        if (num_new := self._hold_cached(sequence, ranges, state_keys, on_device)) is None:
            return None

        slots = tier.pin(to_load) if tier else []  # or the saves that make room could evict them
        new, awaits_swap = self._supply.take(num_new)
        # A token's KV may come from both, so they share the hit as they share its blocks.
        hit_tokens = end * self._block_size
        loaded_tokens = hit_tokens * len(to_load) // max(len(hits), 1)
        self.hit_tokens += hit_tokens - loaded_tokens
        if tier:
            for block, key in zip(new, to_load, strict=False):
                pool.cache_block(block, key)
            tier.load(slots, new[: len(to_load)], loaded_tokens)
            sequence.sources.add(tier.source, hit_tokens - loaded_tokens, hit_tokens)
            self._supply.next_step_awaits_swap = True  # any sequence may hit on these from now on
        empty = new[len(to_load) :]
        allocation = self._build_allocation(sequence, ranges, keys, match, state_keys, empty)
        return allocation._replace(awaits_swap=awaits_swap)

    def for_peer(
        self, sequence: CacheableSequence, length: int, chunk_tokens: int
    ) -> Allocation | None:
        """Holds the blocks that a sequence needs after a peer has computed its tokens, or none.

        The peer can fill any block, so each group reuses what it has, whatever the others lack.
        Nothing is loaded from a tier. The peer needs those blocks anyway, and sends them
        beside the steps, whereas a load would hold up every sequence on this node.
        """
        last = (len(sequence.token_ids) - 1) // self._block_size
        ranges, cache = self._ranges_to_reserve(last, length, chunk_tokens), self._prefix_cache
        keys = [cache.run_on_device(sequence, i, each.start) for i, each in enumerate(ranges)]
        index = cache.last_state_index(sequence)
        state_keys = cache.reusable_state_keys(sequence, index) if self._layout.state_groups else []
        on_device = [self._pool.by_hash[key] for key in chain(*keys, state_keys)]
        if (num_new := self._hold_cached(sequence, ranges, state_keys, on_device)) is None:
            return None
        match, (new, awaits_swap) = PrefixMatch(index, None), self._supply.take(num_new)
        allocation = self._build_allocation(sequence, ranges, keys, match, state_keys, new)
        return allocation._replace(awaits_swap=awaits_swap)

    def _ranges_to_reserve(self, index: int, length: int, chunk_tokens: int) -> list[range]:
        chunk_blocks = self._layout.chunk_blocks(chunk_tokens)
        return [kind.to_reserve(index, length, chunk_blocks) for kind in self._layout.token_groups]

    def _hold_cached(
        self,
        sequence: CacheableSequence,
        ranges: list[range],
        state_keys: list[bytes],
        cached: list[int],
    ) -> int | None:
        """Holds the cached blocks if the rest are available too. Returns how many those are."""
        num_new = sum(len(each) + sequence.num_forks for each in ranges) - len(cached)
        num_new += len(state_keys) + self._states.num_own_blocks(sequence)
        if num_new + self._pool.count_cached(cached) > self._pool.available:
            return None
        self._pool.reuse(cached)
        return num_new

    def _build_allocation(
        self,
        sequence: CacheableSequence,
        ranges: list[range],
        keys: list[list[bytes]],
        match: PrefixMatch,
        state_keys: list[bytes],
        new_blocks: list[int],
    ) -> Allocation:
        """Fills each group's range with the blocks that have its keys, and then with new ones."""
        groups, first_blocks, new = [], [], iter(new_blocks)
        num_full_blocks = len(sequence.request.token_ids) // self._block_size
        for indices, own_keys in zip(ranges, keys, strict=True):
            blocks = [NO_BLOCK] * indices.start + [self._pool.by_hash[key] for key in own_keys]
            first_blocks.append(len(blocks))
            blocks += islice(new, indices.stop - len(blocks))
            if sequence.is_copy:  # no other node has the blocks of its answer
                self._pool.mark_copies(blocks[first_blocks[-1] : num_full_blocks])
            groups.append(GroupTable(blocks, indices.start, list(islice(new, sequence.num_forks))))
        num_token_blocks = self._layout.blocks_for(len(sequence.token_ids))
        state = None
        if self._layout.state_groups:
            state = self._states.new_table(sequence, match, bool(state_keys), new)
            first_blocks += self._states.first_blocks(state)
        return Allocation(tuple(groups), tuple(first_blocks), num_token_blocks, state)
