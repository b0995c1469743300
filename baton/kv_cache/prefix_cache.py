"""Finds a sequence's leading blocks by their hashes, on the device or in a tier."""

from collections.abc import Sequence
from itertools import chain, takewhile
from typing import NamedTuple

from baton.core.block_hashes import BlockHashes, routing_keys
from baton.core.kv import Fingerprint
from baton.core.messages import KVEvents
from baton.core.request import PoolingType
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.block_table import CacheableSequence
from baton.kv_cache.tiers.base import KVTier


class PrefixMatch(NamedTuple):
    """The longest run of a sequence's blocks, from the first, whose KV exists on this node."""

    hashes: list[bytes]
    tier: KVTier | None  # has those that the device lacks


class PrefixCache:
    """Hashes full blocks, looks prefixes up, and tells routers which hashes this node has.

    When it is not enabled, it keeps only the blocks of preempted sequences, for their own return.
    """

    def __init__(
        self, fingerprint: Fingerprint, pool: BlockPool, tiers: Sequence[KVTier], is_enabled: bool
    ) -> None:
        self.fingerprint = fingerprint
        self._pool = pool
        self._tiers = tiers
        self._is_enabled = is_enabled
        self._block_size = fingerprint.layout.block_size

    def match_on_device(self, sequence: CacheableSequence, first_block: int) -> list[bytes]:
        """Returns the hashes of the run of blocks from `first_block` that the device has."""
        hashes = self._reusable_hashes(sequence, first_block)
        return list(takewhile(self._pool.by_hash.__contains__, hashes))

    def match(self, sequence: CacheableSequence, use_tiers: bool) -> PrefixMatch:
        """Matches on the device, and extends the match with the tier that takes it furthest."""
        hashes, on_device = self._reusable_hashes(sequence, 0), self._pool.by_hash
        best = PrefixMatch(list(takewhile(on_device.__contains__, hashes)), None)
        num_on_device = len(best.hashes)
        for tier in self._tiers if use_tiers else ():
            if sequence.preemptions and not tier.is_worth_swapping(len(sequence.token_ids)):
                continue
            end, in_tier = num_on_device, tier.hashes
            while end < len(hashes) and (hashes[end] in in_tier or hashes[end] in on_device):
                end += 1
            if end > len(best.hashes):
                best = PrefixMatch(hashes[:end], tier)
        return best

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
            indices = range(table.num_hashed_blocks, num_full)
            for index, block_hash in zip(indices, self._hashes(sequence, indices), strict=True):
                self._pool.cache_block(table.blocks[index], block_hash)
            table.num_hashed_blocks = num_full

    def snapshot(self) -> KVEvents:
        """Lists all that is cached, for a router that has just subscribed."""
        hashes = {*self._pool.by_hash, *chain.from_iterable(tier.hashes for tier in self._tiers)}
        return KVEvents(routing_keys(hashes if self._is_enabled else ()), ())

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
        return KVEvents(routing_keys(changed - removed), routing_keys(removed))

    def _reusable_hashes(self, sequence: CacheableSequence, first_block: int) -> list[bytes]:
        """Returns the hashes of the blocks that the sequence need not compute itself."""
        params = sequence.request.params
        if params.prompt_logprobs is not None or params.pooling is PoolingType.MEAN:
            return []  # these read every token's hidden state, which no block holds
        if not (self._is_enabled or sequence.preemptions):
            return []
        # The last token is always computed, since the next one is sampled from it.
        end_block = (len(sequence.token_ids) - 1) // self._block_size
        return self._hashes(sequence, range(first_block, end_block))

    def _hashes(self, sequence: CacheableSequence, indices: range) -> list[bytes]:
        table = sequence.block_table
        table.hashes = table.hashes or BlockHashes(self.fingerprint, sequence.request)
        return table.hashes.for_blocks(sequence.token_ids, indices)
