"""The interface of a KV tier's memory on one rank. A `KVTier` on rank 0 tracks its blocks."""

from collections.abc import Callable
from typing import Protocol

from baton.kv_cache.tiers.base import Swap


class TierStorage(Protocol):
    """Holds this rank's share of a tier's blocks, and copies them beside the model's steps."""

    name: str  # as in `Swap.tier`

    def start(self, swap: Swap) -> Callable[[], None]:
        """Starts the copies. Returns a function that waits for them, and for all earlier ones."""

    def wait_for_swaps(self, all_layers: bool) -> Callable[[int], None] | None:
        """Makes the step that is being launched wait for the swaps that have been started.

        It may wait only for the first layer, unless `all_layers` is set. It then returns a function
        to call after each layer's KV is written, which waits for the next layer.
        """
