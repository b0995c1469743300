"""Holds the KV of a sequence that leaves this node, so that another can read it by its keys."""

from typing import NamedTuple

from baton.core.kv import KVLayout
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.block_table import NO_BLOCK, CacheableSequence, by_position
from baton.kv_cache.prefix_cache import PrefixCache


class PinnedPrefix(NamedTuple):
    """All that another node needs in order to go on from a block border of a sequence."""

    num_blocks: int = 0  # of tokens, before that border
    blocks: tuple[int, ...] = ()  # of all groups


class PrefixPinner:
    """The part of `KVCacheManager` that pins prefixes. It works with prefix caching off too."""

    def __init__(self, layout: KVLayout, pool: BlockPool, prefix_cache: PrefixCache) -> None:
        self._layout = layout
        self._pool = pool
        self._prefix_cache = prefix_cache

    def pin(self, sequence: CacheableSequence) -> PinnedPrefix:
        """Caches and holds the full blocks and the state of a sequence that gets no further step.

        The prefix is empty if the sequence is not running, or if one of those blocks is gone.
        """
        table, cache, pool = sequence.block_table, self._prefix_cache, self._pool
        # The reader computes the last token, since the next one is sampled from it.
        num_tokens = min(sequence.num_computed_tokens, len(sequence.token_ids) - 1)
        end = table.state.index if table.state else num_tokens // self._layout.block_size
        if not (end and sequence.num_computed_tokens):
            return PinnedPrefix()
        parts = []
        for group, (kind, own) in enumerate(
            zip(self._layout.token_groups, table.groups, strict=True)
        ):
            first = kind.first_needed(end)
            parts.append((own.blocks[first:end], cache.keys(sequence, group, range(first, end))))
        if table.state:
            parts.append((table.state.current, cache.state_keys(sequence, end)))
        # An equal block of another sequence may have a key already, and then stands in.
        found = [list(map(self._block_for, blocks, keys)) for blocks, keys in parts]
        if any(NO_BLOCK in blocks for blocks in found):
            return PinnedPrefix()
        pool.hold(held := by_position(found))
        return PinnedPrefix(end, tuple(held))

    def unpin(self, prefix: PinnedPrefix) -> None:
        """Releases the blocks. They stay cached only if prefix caching is on."""
        pool = self._pool
        pool.release(prefix.blocks)
        if not self._prefix_cache.is_enabled:
            pool.discard([block for block in prefix.blocks if pool.count_cached((block,))])

    def _block_for(self, own: int, key: bytes) -> int:
        if own != NO_BLOCK and key not in self._pool.by_hash:
            self._pool.cache_block(own, key)
        return self._pool.by_hash.get(key, NO_BLOCK)
