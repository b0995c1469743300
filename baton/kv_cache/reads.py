"""Finds and holds the cached blocks that a peer reads, on the device and in the tiers."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from baton.core.kv_sources import WantedPrefix
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.block_supply import BlockSupply
from baton.kv_cache.block_table import by_position
from baton.kv_cache.prefix_cache import is_in_either
from baton.kv_cache.prefix_keys import PrefixKeys
from baton.kv_cache.tiers.base import KVTier

# A tier's blocks pass through at most this many device blocks at a time. So a read evicts little,
# and a swap that a step needs never waits long behind it.
MAX_STAGING_BLOCKS = 256


class BlockBatch(NamedTuple):
    """Device blocks to send in one transfer."""

    blocks: list[int]
    places: Sequence[int]  # of each block, among all the keys of its prefix
    group_sizes: tuple[int, ...]


@dataclass(eq=False)
class HeldPrefix:
    """The blocks of a prefix that a peer lacks. They are held until `PrefixFinder.release`."""

    end: int  # the block at whose start the prefix ends
    group_sizes: list[int]
    on_device: list[list[int]]  # by group
    device_places: Sequence[int]  # empty once those blocks have been taken
    tier: KVTier | None = None
    slots: list[int] = field(default_factory=list)  # of the tier, that are yet to be loaded
    slot_places: list[int] = field(default_factory=list)
    staging: list[int] = field(default_factory=list)


class PrefixFinder:
    """The part of `KVCacheManager` for the reads of peers. No step waits for what it does."""

    def __init__(
        self, prefix_keys: PrefixKeys, pool: BlockPool, supply: BlockSupply, tiers: Sequence[KVTier]
    ) -> None:
        self._prefix_keys = prefix_keys
        self._pool = pool
        self._supply = supply
        self._tiers = tiers

    def hold(self, wanted: WantedPrefix, spare_blocks: int) -> HeldPrefix:
        """Holds as much of the prefix as this node has, but leaves `spare_blocks` available."""
        pool, tiers = self._pool, self._tiers
        room = max(pool.available - spare_blocks, 0)
        while True:
            end, tier = self._longest_hit(wanted, tiers)
            keys = self._prefix_keys.keys(wanted, end)
            on_device = [[pool.by_hash[key] for key in own if key in pool.by_hash] for own in keys]
            room_left = room - pool.count_cached(chain.from_iterable(on_device))
            if room_left < 0:
                shorter = max(end + room_left // len(keys), wanted.start)
                wanted = replace(wanted, hashes=wanted.hashes[:shorter])
            elif tier and not room_left:
                tiers = ()
            else:
                break
        pool.hold(chain.from_iterable(on_device))
        sizes = list(map(len, keys))
        prefix = HeldPrefix(end, sizes, on_device, range(sum(sizes)))
        if tier:
            self._hold_in_tier(prefix, tier, list(chain.from_iterable(keys)), room_left)
        return prefix

    def take_batch(self, prefix: HeldPrefix) -> BlockBatch | None:
        """Returns the next blocks to send, once the swaps that are queued by now have finished.

        The batch before it must have been sent, since they may use the same staging blocks.
        """
        if prefix.device_places:
            blocks = list(chain.from_iterable(prefix.on_device))
            places, prefix.device_places = prefix.device_places, ()
        elif prefix.tier and prefix.slots:
            count = min(len(prefix.slots), len(prefix.staging))
            blocks, places = prefix.staging[:count], prefix.slot_places[:count]
            prefix.tier.load(prefix.slots[:count], blocks, num_tokens=0)
            del prefix.slots[:count], prefix.slot_places[:count]
        else:
            return None
        ends = [bisect_left(places, end) for end in accumulate(prefix.group_sizes, initial=0)]
        return BlockBatch(blocks, places, tuple(stop - start for start, stop in pairwise(ends)))

    def is_discarded(self, prefix: HeldPrefix) -> bool:
        """Whether one of its blocks has turned out, since it was held, to have NaN perhaps."""
        discarded = self._pool.discarded
        return bool(discarded) and not all(map(discarded.isdisjoint, prefix.on_device))

    def release(self, prefix: HeldPrefix) -> None:
        self._pool.release(by_position(prefix.on_device) + prefix.staging)
        if prefix.tier:
            prefix.tier.unpin(prefix.slots)

    def _longest_hit(
        self, wanted: WantedPrefix, tiers: Sequence[KVTier]
    ) -> tuple[int, KVTier | None]:
        on_device = self._pool.by_hash
        best, best_tier = self._prefix_keys.longest_hit(wanted, on_device.__contains__), None
        for tier in tiers if best < len(wanted.hashes) else ():
            end = self._prefix_keys.longest_hit(wanted, is_in_either(on_device, tier.hashes))
            if end > best:
                best, best_tier = end, tier
        return best, best_tier

    def _hold_in_tier(self, prefix: HeldPrefix, tier: KVTier, keys: list[bytes], room: int) -> None:
        """Pins the blocks that the device lacks, and takes staging blocks for them.

        Those get no keys, so no step reads them or has to wait for their swaps.
        """
        pool = self._pool
        prefix.device_places = [at for at, key in enumerate(keys) if key in pool.by_hash]
        prefix.slot_places = [at for at, key in enumerate(keys) if key not in pool.by_hash]
        prefix.tier, prefix.slots = tier, tier.pin([keys[at] for at in prefix.slot_places])
        count = min(len(prefix.slots), MAX_STAGING_BLOCKS, max(room // 2, 1))
        prefix.staging, _ = self._supply.take(count)
