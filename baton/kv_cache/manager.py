"""Gives sequences their KV blocks. Nothing outside this package turns positions into blocks."""

from collections import deque
from collections.abc import Collection, Reversible, Sequence
from copy import copy
from typing import NamedTuple

from baton.core.engine_stats import EngineStats
from baton.core.kv import Fingerprint
from baton.core.messages import KVEvents
from baton.core.node import BlockCounts, blocks_to_reserve
from baton.core.request import Request
from baton.core.units import ceil_div
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.block_table import BlockTable, CacheableSequence
from baton.kv_cache.prefix_cache import PrefixCache
from baton.kv_cache.tiers.base import KVTier, Swap

BlockCopies = tuple[tuple[int, int], ...]  # (source, target)


class Allocation(NamedTuple):
    """Blocks that are held for a sequence, and are not in its block table yet."""

    blocks: tuple[int, ...]
    num_cached_blocks: int  # leading blocks that the prefix cache supplied, with their KV
    num_token_blocks: int  # leading blocks that its present tokens take; the rest are for growth


class KVSize(NamedTuple):
    """The size of a part of a sequence's KV."""

    blocks: int
    tokens: int


class KVCacheManager:
    """Allocates, shares and frees the blocks of sequences, and moves them to and from the tiers."""

    def __init__(
        self,
        fingerprint: Fingerprint,
        pool: BlockPool,
        tiers: Sequence[KVTier] = (),
        enable_prefix_caching: bool = True,
    ) -> None:
        self.pool = pool
        self._tiers = tiers
        self._prefix_cache = PrefixCache(fingerprint, pool, tiers, enable_prefix_caching)
        self._layout = fingerprint.layout
        self._block_size = fingerprint.layout.block_size
        self._copies: list[tuple[int, int]] = []  # for the next step
        self._next_step_awaits_swap = False
        self._swapping: deque[KVTier] = deque()  # the tier of each swap in flight, oldest first
        self._hit_tokens = 0

    # For the scheduler: a sequence's blocks, from first to last.

    def reserve(self, sequence: CacheableSequence, remote_prefill: bool) -> Allocation | None:
        """Holds all the blocks that a new sequence needs to start, or none."""
        request = sequence.request
        if sequence.prefill_only:
            count = self._layout.blocks_for(len(request.token_ids))
        else:
            count = blocks_to_reserve(request, self._layout)
        return self._allocate_with_prefix(sequence, count, remote_prefill)

    def assign(self, sequence: CacheableSequence, allocation: Allocation) -> int:
        """Puts the blocks in the sequence's table. Returns the tokens whose KV they have."""
        table, end = sequence.block_table, len(allocation.blocks) - sequence.num_forks
        table.blocks, table.fork_blocks = [*allocation.blocks[:end]], [*allocation.blocks[end:]]
        table.num_hashed_blocks = allocation.num_cached_blocks
        return allocation.num_cached_blocks * self._block_size

    def extend(self, sequence: CacheableSequence, num_tokens: int) -> bool:
        """Gives the sequence blocks for `num_tokens`. Returns False if too few are available."""
        blocks = sequence.block_table.blocks
        missing = ceil_div(num_tokens, self._block_size) - len(blocks)
        if missing > 0:
            if missing > self.pool.available:
                return False
            blocks += self._allocate(missing)
        return True

    def can_hold(self, sequence: CacheableSequence, num_tokens: int) -> bool:
        """Whether the sequence's present blocks have room for `num_tokens`."""
        return num_tokens <= len(sequence.block_table.blocks) * self._block_size

    def share_cached_blocks(self, sequence: CacheableSequence) -> int:
        """Replaces the sequence's next blocks with those that others have filled since it started.

        Returns the number of tokens that it no longer has to compute.
        """
        first_block, offset = divmod(sequence.num_computed_tokens, self._block_size)
        num_shared = 0 if offset else self.deduplicate(sequence, first_block) * self._block_size
        self._hit_tokens += num_shared
        return num_shared

    def deduplicate(self, sequence: CacheableSequence, first_block: int) -> int:
        """Replaces blocks from `first_block` on with equal ones from the cache. Returns how many.

        No step in flight may use the blocks that it gives up.
        """
        table, pool = sequence.block_table, self.pool
        hashes = self._prefix_cache.match_on_device(sequence, first_block)
        for index, block_hash in enumerate(hashes, first_block):
            pool.hold([block := pool.by_hash[block_hash]])
            pool.release([table.blocks[index]])
            table.blocks[index] = block
            table.num_synced_blocks = min(table.num_synced_blocks, index)
        return len(hashes)

    def cache_full_blocks(self, sequence: CacheableSequence) -> None:
        """Offers the sequence's full blocks to the prefix cache."""
        self._prefix_cache.cache_full_blocks(sequence)

    def fork(self, prompt: CacheableSequence, choices: Sequence[CacheableSequence]) -> None:
        """Gives each choice the prompt's full blocks, shared, and a last block of its own.

        A choice's first step copies the prompt's partly filled block into that last block.
        """
        parent = prompt.block_table
        num_full, offset = divmod(prompt.num_computed_tokens, self._block_size)
        self.pool.hold(parent.blocks * len(choices))
        for choice, own_block in zip(choices, parent.fork_blocks, strict=True):
            choice.block_table = BlockTable(
                blocks=[*parent.blocks[:num_full], own_block],
                cow_source=parent.blocks[-1] if offset else None,
                hashes=copy(parent.hashes),
            )
        parent.fork_blocks = []

    def preempt(self, sequence: CacheableSequence) -> None:
        """Frees the sequence's blocks, and leaves the full ones cached for its return."""
        self._prefix_cache.cache_full_blocks(sequence, is_preempted=True)
        self.free(sequence)

    def resume(self, sequence: CacheableSequence) -> int | None:
        """Gives a preempted sequence all its blocks again, or none.

        Returns the tokens whose KV was still cached, or None if too few blocks are available.
        """
        count = self._layout.blocks_for(len(sequence.token_ids)) + sequence.num_forks
        allocation = self._allocate_with_prefix(sequence, count, remote_prefill=False)
        return None if allocation is None else self.assign(sequence, allocation)

    def discard(self, sequence: CacheableSequence) -> bool:
        """Removes the sequence's blocks from the cache and the tiers, since they may hold NaN.

        Returns whether any of them had been discarded already, for another sequence.
        """
        blocks = sequence.block_table.blocks
        was_discarded = not self.pool.discarded.isdisjoint(blocks)
        hashes = self.pool.discard(blocks)
        for tier in self._tiers:
            tier.discard(hashes)
        return was_discarded

    def free(self, sequence: CacheableSequence) -> None:
        """Releases all of the sequence's blocks. No step in flight may use them."""
        table = sequence.block_table
        self.pool.release(table.blocks + table.fork_blocks)
        if table.cow_source is not None:
            self.pool.release([table.cow_source])
        sequence.block_table = BlockTable(hashes=table.hashes)

    # For the scheduler: steps.

    def schedule_span(self, sequence: CacheableSequence, start: int) -> tuple[int, list[int]]:
        """Notes that the next step computes the sequence from `start` to `num_computed_tokens`.

        Returns the update to the runner's block table: the first index, and the blocks from there.
        """
        table = sequence.block_table
        if table.cow_source is not None:  # the step takes over the hold on the source
            self._copies.append((table.cow_source, table.blocks[start // self._block_size]))
            table.cow_source = None
        self._prefix_cache.cache_full_blocks(sequence)
        first_new, table.num_synced_blocks = table.num_synced_blocks, len(table.blocks)
        return first_new, table.blocks[first_new:]

    def take_step_work(self) -> tuple[BlockCopies, bool]:
        """Returns the copies that the next step makes, and whether it must wait for a swap."""
        work = tuple(self._copies), self._next_step_awaits_swap
        self._copies.clear()
        self._next_step_awaits_swap = False
        return work

    def finish_copies(self, copies: BlockCopies) -> None:
        self.pool.release([source for source, _ in copies])

    # For the roles: the hand-off.

    def size_from(self, first_block: int, request: Request) -> KVSize:
        """Returns the size of the KV of the request's tokens, from `first_block` on."""
        num_tokens = len(request.token_ids)
        blocks = self._layout.blocks_for(num_tokens) - first_block
        return KVSize(blocks, num_tokens - first_block * self._block_size)

    def hold_filled_blocks(self, sequence: CacheableSequence, first_block: int) -> list[int]:
        """Holds and returns a prompt's blocks from `first_block` on that scheduled steps complete.

        A partly filled block counts only at the prompt's end. The hold outlasts the sequence, until
        `release_blocks`.
        """
        num_tokens = sequence.num_computed_tokens
        if num_tokens == len(sequence.request.token_ids):
            end_block = self._layout.blocks_for(num_tokens)
        else:
            end_block = num_tokens // self._block_size
        blocks = sequence.block_table.blocks[first_block:end_block]
        self.pool.hold(blocks)
        return blocks

    def release_blocks(self, blocks: Reversible[int]) -> None:
        self.pool.release(blocks)

    def quarantine(self, blocks: Collection[int]) -> None:
        """Keeps blocks from being reused while a peer may still write to them."""
        self.pool.quarantine(blocks)

    def end_quarantine(self, blocks: tuple[int, ...]) -> None:
        self.pool.end_quarantine(blocks)

    # For the node: swaps and reports.

    @property
    def is_swapping(self) -> bool:
        return any(tier.is_busy for tier in self._tiers)

    def take_swaps(self, save_ahead: bool = False) -> list[Swap]:
        """Returns the tiers' queued copies, which must be started before the next step.

        With `save_ahead`, an idle tier may also save blocks before they have to be evicted.
        """
        swaps = []
        for tier in self._tiers:
            if save_ahead:
                tier.save_ahead()
            if swap := tier.take_swap():
                swaps.append(swap)
                self._swapping.append(tier)
        return swaps

    def finish_swap(self) -> None:
        """Notes that the oldest swap in flight is done."""
        self._swapping.popleft().finish_swap()

    def reset(self, fingerprint: Fingerprint | None = None) -> None:
        """Empties the prefix cache and the tiers. A new fingerprint seeds all later hashes."""
        self.pool.clear_cache()
        for tier in self._tiers:
            tier.clear()
        if fingerprint:
            self._prefix_cache.fingerprint = fingerprint

    def snapshot(self) -> KVEvents:
        """Lists all that is cached, for a router that has just subscribed."""
        return self._prefix_cache.snapshot()

    def take_events(self) -> KVEvents | None:
        """Lists what entered and left the cache since the last call, if anything did."""
        return self._prefix_cache.take_events()

    def block_counts(self) -> BlockCounts:
        return self.pool.counts()

    def add_stats(self, stats: EngineStats) -> None:
        stats.blocks = self.pool.counts()
        stats.hit_tokens = self._hit_tokens
        for tier in self._tiers:
            tier.add_stats(stats, self._block_size)

    def _allocate_with_prefix(
        self, sequence: CacheableSequence, count: int, remote_prefill: bool
    ) -> Allocation | None:
        """Holds `count` blocks or none. The leading ones come from the prefix cache if they can.

        A remote prefill loads nothing from a tier. The peer has to compute those blocks anyway and
        sends them beside the steps, whereas a load would hold up every sequence on this node.
        """
        pool = self.pool
        hashes, tier = self._prefix_cache.match(sequence, use_tiers=not remote_prefill)
        on_device = [pool.by_hash[each] for each in hashes if each in pool.by_hash]
        to_load = [each for each in hashes if each not in pool.by_hash] if tier else []
        num_new = count - len(on_device)
        if num_new + pool.count_cached(on_device) > pool.available:
            return None

        pool.hold(on_device)
        if tier:
            tier.pin(to_load)  # or the saves that make room for them could evict them
        new = self._allocate_unsaved(num_new) if remote_prefill else self._allocate(num_new)
        cached = on_device
        if tier:
            for block, block_hash in zip(new, to_load, strict=False):
                pool.cache_block(block, block_hash)
            tier.load(to_load, new[: len(to_load)])
            self._next_step_awaits_swap = True
            cached = [pool.by_hash[each] for each in hashes]
        if not remote_prefill:
            self._hit_tokens += len(on_device) * self._block_size
        num_token_blocks = self._layout.blocks_for(len(sequence.token_ids))
        return Allocation((*cached, *new[len(to_load) :]), len(cached), num_token_blocks)

    def _allocate(self, count: int) -> list[int]:
        """Takes blocks for the next step. The tiers save the blocks that are evicted for it."""
        evicted = self.pool.evict_until_free(count)
        blocks = self.pool.allocate(count)
        for tier in self._tiers if evicted else ():
            self._next_step_awaits_swap |= tier.save(evicted)
        return blocks

    def _allocate_unsaved(self, count: int) -> list[int]:
        """Takes blocks for a peer to write to, and drops the blocks that are evicted for it.

        The grant would have to wait for a save, and no later hand-off would load what was saved.
        """
        remaining = self.pool.available - count
        spare = max((tier.num_spare_blocks(remaining) for tier in self._tiers), default=0)
        self.pool.evict_until_free(count + spare)
        return self.pool.allocate(count)
