"""Finds a sequence's leading blocks by their hashes, on the device or in a tier."""

from collections.abc import Collection, Sequence
from itertools import chain, takewhile
from typing import NamedTuple

from baton.core.block_hashes import (
    HASH_BYTES,
    BlockHashes,
    group_routing_key,
    group_suffix,
    routing_keys,
)
from baton.core.kv import Fingerprint
from baton.core.messages import KVEvents
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.block_table import NO_BLOCK, CacheableSequence
from baton.kv_cache.prefix_keys import HasKey, PrefixKeys, group_keys
from baton.kv_cache.tiers.base import KVTier


class PrefixMatch(NamedTuple):
    """The longest prefix of a sequence from which this node has all the KV to go on."""

    num_blocks: int
    tier: KVTier | None  # has those that the device lacks
    # The prefix that the attention layers have. It is longer if no state was saved at its end.
    num_seen_blocks: int = 0


class PrefixCache:
    """Hashes full blocks, looks prefixes up, and tells routers which hashes this node has.

    The pool and the tiers keep a block under its key, which `PrefixKeys` defines. When the cache is
    not enabled, it keeps only the blocks of sequences that are preempted, move or have sources.
    """

    def __init__(
        self, fingerprint: Fingerprint, pool: BlockPool, tiers: Sequence[KVTier], is_enabled: bool
    ) -> None:
        self.fingerprint = fingerprint
        self._pool = pool
        self._tiers = tiers
        self.is_enabled = is_enabled
        self._layout = fingerprint.layout
        self._block_size = fingerprint.layout.block_size
        self.prefix_keys = PrefixKeys(self._layout)
        self._has_states = bool(self._layout.state_groups)

    def keys(self, sequence: CacheableSequence, group: int, indices: range) -> list[bytes]:
        """Returns the keys of some of the sequence's full blocks."""
        return list(group_keys(self._hashes(sequence, indices), group)) if indices else []

    def match(self, sequence: CacheableSequence, start: int, use_tiers: bool) -> PrefixMatch:
        """Matches on the device, and extends the match with the tier that takes it furthest.

        The sequence has its own blocks before `start`.
        """
        hashes, on_device = self.matchable_hashes(sequence), self._pool.by_hash
        hits, first_blocks = self.prefix_keys.hits, [start] * len(self._layout.groups)
        best, seen = hits(hashes, first_blocks, on_device.__contains__)
        best_tier = None
        for tier in self._tiers if use_tiers and best < len(hashes) else ():
            if sequence.preemptions and not tier.is_worth_swapping(len(sequence.token_ids)):
                continue
            if in_tier := tier.hashes:
                end, in_both = hits(hashes, first_blocks, is_in_either(on_device, in_tier))
                seen = max(seen, in_both)
                if end > best:
                    best, best_tier = end, tier
        return PrefixMatch(best, best_tier, seen)

    def matchable_hashes(self, sequence: CacheableSequence) -> list[bytes]:
        """Returns the hashes of the longest prefix that a cache could supply to the sequence."""
        hashes = self._reusable_hashes(sequence)
        if self._has_states:
            del hashes[self.last_state_index(sequence) :]
        return hashes

    def run_on_device(self, sequence: CacheableSequence, group: int, start: int) -> list[bytes]:
        """Returns the keys of the run of one group's blocks from `start` that the device has."""
        keys = group_keys(self._reusable_hashes(sequence)[start:], group)
        return list(takewhile(self._pool.by_hash.__contains__, keys))

    def cache_full_blocks(self, sequence: CacheableSequence, is_preempted: bool = False) -> None:
        """Registers the blocks that the sequence's scheduled steps leave full.

        Those steps need not have run: steps run in order, so no reader comes before the writer.
        """
        table = sequence.block_table
        if sequence.num_computed_tokens // self._block_size <= table.num_hashed_blocks:
            return  # as in most decode steps
        num_tokens = len(sequence.token_ids)
        # The last token may share a span with a draft, from which a NaN would spread to its KV.
        num_final = num_tokens - bool(sequence.unverified_drafts)
        num_full = min(sequence.num_computed_tokens, num_final) // self._block_size
        if num_full > table.num_hashed_blocks and self.keeps(sequence, is_preempted):
            first = table.num_hashed_blocks
            hashes = self._hashes(sequence, range(first, num_full))
            for group, own in enumerate(table.groups):
                skipped = max(own.first - first, 0)
                blocks = own.blocks[first + skipped : num_full]
                for block, key in zip(blocks, group_keys(hashes[skipped:], group), strict=True):
                    if block != NO_BLOCK:
                        self._pool.cache_block(block, key)
            table.num_hashed_blocks = num_full

    def keeps(self, sequence: CacheableSequence, is_preempted: bool) -> bool:
        """Whether the sequence's blocks are to be cached."""
        num_tokens = len(sequence.token_ids)
        return self.is_enabled or (
            is_preempted and any(tier.is_worth_swapping(num_tokens) for tier in self._tiers)
        )

    # Recurrent states.

    def last_state_index(self, sequence: CacheableSequence) -> int:
        """Returns the last block at whose start the sequence's state may stand for now.

        The last known token may be computed again, so the state must not include it.
        """
        return self.state_index_at(len(sequence.token_ids), sequence.request.prompt_len)

    def state_index_at(self, num_tokens: int, prompt_len: int) -> int:
        """Returns `last_state_index` for a sequence of `num_tokens`, whichever node made them."""
        if num_tokens == prompt_len:
            return self._layout.reusable_blocks(num_tokens)
        return (num_tokens - 1) // self._block_size

    def hash_before(self, sequence: CacheableSequence, index: int) -> bytes:
        """Returns the hash of the state that stands at the start of this block."""
        return self._hashes(sequence, range(index - 1, index))[0]

    def state_keys(self, sequence: CacheableSequence, index: int) -> list[bytes]:
        """Returns the keys of the state at the start of this block, if the model has one there."""
        if not (index and self._has_states):
            return []
        return self.keys_of_state(self.hash_before(sequence, index))

    def keys_of_state(self, block_hash: bytes) -> list[bytes]:
        return self.prefix_keys.of_state(block_hash)

    def has_state(self, block_hash: bytes) -> bool:
        """Whether the device has every block of this state."""
        return self.prefix_keys.has_state(block_hash, self._pool.by_hash.__contains__)

    def reusable_state_keys(self, sequence: CacheableSequence, index: int) -> list[bytes]:
        """Returns `state_keys` if the device has that state, and the sequence may use it."""
        hashes = self._reusable_hashes(sequence)
        has_state = 0 < index <= len(hashes) and self.has_state(hashes[index - 1])
        return self.state_keys(sequence, index) if has_state else []

    def cache_state(self, block_hash: bytes, blocks: list[int]) -> None:
        for block, key in zip(blocks, self.keys_of_state(block_hash), strict=True):
            self._pool.cache_block(block, key)

    # Reports for routers.

    def snapshot(self) -> KVEvents:
        """Lists all that is cached, for a router that has just subscribed."""
        keys = {*self._pool.by_hash, *chain.from_iterable(tier.hashes for tier in self._tiers)}
        return self._events(keys if self.is_enabled else set())

    def take_events(self) -> KVEvents | None:
        """Lists what was added and removed since the last call, if anything was."""
        changed = self._pool.take_changed_hashes()
        for tier in self._tiers:
            changed |= tier.take_changed_hashes()
        return self._events(changed) if changed and self.is_enabled else None

    def _events(self, keys: set[bytes]) -> KVEvents:
        """Sorts the keys by where their blocks are now."""
        removed = off_device = keys.difference(self._pool.by_hash)
        for tier in self._tiers:
            removed = removed.difference(tier.hashes)
        places = keys - off_device, removed, off_device - removed
        return KVEvents(*map(self._routing_keys, places))

    def _routing_keys(self, keys: Collection[bytes]) -> tuple[int, ...]:
        if len(self._layout.groups) == 1:
            return routing_keys(keys)
        reported: list[int] = []
        for group in self._layout.reported_groups:
            suffix = group_suffix(group)
            hashes = (key[:HASH_BYTES] for key in keys if key[HASH_BYTES:] == suffix)
            reported += (group_routing_key(key, group) for key in routing_keys(hashes))
        return tuple(reported)

    def _reusable_hashes(self, sequence: CacheableSequence) -> list[bytes]:
        """Returns the hashes of the blocks that the sequence need not compute itself."""
        if sequence.request.params.reads_every_position:
            return []
        if not (self.is_enabled or sequence.preemptions or sequence.prefix_sources):
            return []
        # The last token is always computed, since the next one is sampled from it.
        end_block = (len(sequence.token_ids) - 1) // self._block_size
        return self._hashes(sequence, range(end_block))

    def _hashes(self, sequence: CacheableSequence, indices: range) -> list[bytes]:
        table = sequence.block_table
        table.hashes = table.hashes or BlockHashes(self.fingerprint, sequence.request)
        return table.hashes.for_blocks(sequence.token_ids, indices)


def is_in_either(first: Collection[bytes], second: Collection[bytes]) -> HasKey:
    return lambda key: key in first or key in second
