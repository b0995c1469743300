"""The interface through which the cache manager uses a KV tier.

A tier has two halves. A `KVTier` tracks its blocks beside the scheduler, and a `TierStorage` of the
same name (`baton/worker/offload/`) moves the bytes on every rank. They talk through `Swap`s.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from baton.core.cache_sources import CacheSource
from baton.core.engine_stats import EngineStats
from baton.kv_cache.block_pool import EvictedBlock


class Swap(NamedTuple):
    """A batch of copies between device blocks and one tier's slots. The saves come first."""

    tier: str
    saves: list[tuple[int, int]]  # (block, slot)
    loads: list[tuple[int, int]]  # (slot, block)


class KVTier(Protocol):
    """Keeps blocks that were evicted from the device, by hash, and brings them back.

    It gathers copies into its next swap, and holds their device blocks until that swap is done.
    A block's hash also names its cache group, and a tier treats the blocks of all groups alike.
    """

    source: CacheSource  # what the tokens that it loads count as

    @property
    def hashes(self) -> Collection[bytes]:
        """The hashes of the blocks that it can load."""

    @property
    def is_busy(self) -> bool:
        """Whether it has copies queued or in flight."""

    def is_worth_swapping(self, num_tokens: int) -> bool:
        """Whether swapping a preempted sequence of this length beats computing it again."""

    def pin(self, hashes: list[bytes]) -> list[int]:
        """Returns the slots of these blocks, and keeps each until it is loaded or unpinned."""

    def unpin(self, slots: list[int]) -> None:
        """Releases pinned slots that will not be loaded."""

    def load(self, slots: list[int], blocks: list[int], num_tokens: int) -> None:
        """Queues copies of pinned slots into device blocks, which saves computing `num_tokens`."""

    def save(self, evicted: list[EvictedBlock]) -> bool:
        """Queues copies of blocks that were just evicted. Returns whether it queued any."""

    def save_ahead(self) -> None:
        """May evict and save blocks before they are needed, so that no step waits for a save."""

    def take_swap(self) -> Swap | None:
        """Returns the queued copies, if there are any."""

    def finish_swap(self) -> None:
        """Releases what its oldest swap held."""

    def discard(self, hashes: list[bytes]) -> None:
        """Drops those of these blocks that it has."""

    def clear(self) -> None:
        """Drops every block."""

    def take_changed_hashes(self) -> set[bytes]:
        """Returns the hashes that were added or removed since the last call."""

    def add_stats(self, stats: EngineStats) -> None:
        """Fills in its counters."""
