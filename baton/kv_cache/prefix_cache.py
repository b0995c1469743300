"""Finds a sequence's leading blocks by their hashes, on the device or in a tier."""

from collections.abc import Callable, Collection, Iterable, Sequence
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
from baton.core.request import PoolingType
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.block_table import NO_BLOCK, CacheableSequence
from baton.kv_cache.tiers.base import KVTier


class PrefixMatch(NamedTuple):
    """The longest prefix of a sequence from which this node has all the KV to go on."""

    num_blocks: int
    tier: KVTier | None  # has those that the device lacks


class PrefixCache:
    """Hashes full blocks, looks prefixes up, and tells routers which hashes this node has.

    The pool and the tiers keep a block under its *key*: its hash, and then its cache group. When
    the cache is not enabled, it keeps only the blocks of preempted sequences, for their own return.
    """

    def __init__(
        self, fingerprint: Fingerprint, pool: BlockPool, tiers: Sequence[KVTier], is_enabled: bool
    ) -> None:
        self.fingerprint = fingerprint
        self._pool = pool
        self._tiers = tiers
        self._is_enabled = is_enabled
        self._layout = fingerprint.layout
        self._block_size = fingerprint.layout.block_size

    def keys(self, sequence: CacheableSequence, group: int, indices: range) -> list[bytes]:
        """Returns the keys of some of the sequence's full blocks."""
        return list(_keys(self._hashes(sequence, indices), group)) if indices else []

    def match(self, sequence: CacheableSequence, start: int, use_tiers: bool) -> PrefixMatch:
        """Matches on the device, and extends the match with the tier that takes it furthest.

        The sequence has its own blocks before `start`.
        """
        hashes, on_device = self._reusable_hashes(sequence), self._pool.by_hash
        best = PrefixMatch(self._longest_hit(hashes, start, on_device.__contains__), None)
        for tier in self._tiers if use_tiers and best.num_blocks < len(hashes) else ():
            if sequence.preemptions and not tier.is_worth_swapping(len(sequence.token_ids)):
                continue
            if in_tier := tier.hashes:
                end = self._longest_hit(hashes, start, _is_in_either(on_device, in_tier))
                best = PrefixMatch(end, tier) if end > best.num_blocks else best
        return best

    def run_on_device(self, sequence: CacheableSequence, group: int, start: int) -> list[bytes]:
        """Returns the keys of the run of one group's blocks from `start` that the device has."""
        keys = _keys(self._reusable_hashes(sequence)[start:], group)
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
        if num_full > table.num_hashed_blocks and (
            self._is_enabled
            or (is_preempted and any(tier.is_worth_swapping(num_tokens) for tier in self._tiers))
        ):
            first = table.num_hashed_blocks
            hashes = self._hashes(sequence, range(first, num_full))
            for group, own in enumerate(table.groups):
                skipped = max(own.first - first, 0)
                blocks = own.blocks[first + skipped : num_full]
                for block, key in zip(blocks, _keys(hashes[skipped:], group), strict=True):
                    if block != NO_BLOCK:
                        self._pool.cache_block(block, key)
            table.num_hashed_blocks = num_full

    def snapshot(self) -> KVEvents:
        """Lists all that is cached, for a router that has just subscribed."""
        keys = {*self._pool.by_hash, *chain.from_iterable(tier.hashes for tier in self._tiers)}
        return KVEvents(self._routing_keys(keys if self._is_enabled else ()), ())

    def take_events(self) -> KVEvents | None:
        """Lists what was added and removed since the last call, if anything was."""
        changed = self._pool.take_changed_hashes()
        for tier in self._tiers:
            changed |= tier.take_changed_hashes()
        if not (changed and self._is_enabled):
            return None
        removed = changed.difference(self._pool.by_hash)
        for tier in self._tiers:
            removed = removed.difference(tier.hashes)
        return KVEvents(self._routing_keys(changed - removed), self._routing_keys(removed))

    def _routing_keys(self, keys: Collection[bytes]) -> tuple[int, ...]:
        if len(self._layout.groups) == 1:
            return routing_keys(keys)
        reported: list[int] = []
        for group in self._layout.reported_groups:
            suffix = group_suffix(group)
            hashes = (key[:HASH_BYTES] for key in keys if key[HASH_BYTES:] == suffix)
            reported += (group_routing_key(key, group) for key in routing_keys(hashes))
        return tuple(reported)

    def _longest_hit(self, hashes: list[bytes], start: int, has: Callable[[bytes], bool]) -> int:
        """Returns the last index from which every group has the blocks that it needs to go on.

        A group that lacks a block moves the end back to that block, so that a window may then need
        earlier ones. No block is looked up twice.
        """
        end, groups = max(len(hashes), start), self._layout.groups
        present_from = [end] * len(groups)  # each group has its blocks from there to `end`
        while True:
            last_end = end
            for group, kind in enumerate(groups):
                first, stop = max(kind.first_needed(end), start), min(present_from[group], end)
                found = len(list(takewhile(has, _keys(hashes[first:stop], group))))
                if first + found < stop:
                    end = first + found
                present_from[group] = first
            if end == last_end:
                return end

    def _reusable_hashes(self, sequence: CacheableSequence) -> list[bytes]:
        """Returns the hashes of the blocks that the sequence need not compute itself."""
        params = sequence.request.params
        if params.prompt_logprobs is not None or params.pooling is PoolingType.MEAN:
            return []  # these read every token's hidden state, which no block holds
        if not (self._is_enabled or sequence.preemptions):
            return []
        # The last token is always computed, since the next one is sampled from it.
        end_block = (len(sequence.token_ids) - 1) // self._block_size
        return self._hashes(sequence, range(end_block))

    def _hashes(self, sequence: CacheableSequence, indices: range) -> list[bytes]:
        table = sequence.block_table
        table.hashes = table.hashes or BlockHashes(self.fingerprint, sequence.request)
        return table.hashes.for_blocks(sequence.token_ids, indices)


def _keys(hashes: list[bytes], group: int) -> Iterable[bytes]:
    suffix = group_suffix(group)
    return (each + suffix for each in hashes) if suffix else hashes


def _is_in_either(first: Collection[bytes], second: Collection[bytes]) -> Callable[[bytes], bool]:
    return lambda key: key in first or key in second
