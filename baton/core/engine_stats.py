"""The counters and gauges that an engine reports about itself."""

from dataclasses import dataclass

from baton.core.adapters import AdapterSlotStatus
from baton.core.node import BlockCounts, FreeCapacity, PrefillHeadroom

_NO_BLOCKS = BlockCounts(0, 0, 0, 0, 0)
_NO_CAPACITY = FreeCapacity(0, 0)


@dataclass
class EngineStats:
    """A snapshot of one engine. Each part of the engine fills in its fields, in `add_stats`.

    Every field is also one of `NodeStatus`, which carries it to placement and to the metrics.
    """

    # The scheduler. The node adds the requests that wait in its roles.
    running: int = 0
    waiting: int = 0  # sequences that are preempted, or have yet to start
    free_capacity: FreeCapacity = _NO_CAPACITY
    backlog_tokens: int = 0  # prompt tokens that are yet to be computed
    computed_tokens: int = 0
    preemptions: int = 0
    started_sequences: int = 0
    non_finite_sequences: int = 0

    # The KV cache manager.
    blocks: BlockCounts = _NO_BLOCKS
    hit_tokens: int = 0
    cache_age_s: float = 0.0

    # The host tier.
    host_blocks: BlockCounts = _NO_BLOCKS
    host_hit_tokens: int = 0
    spare_blocks: int = 0  # the most device blocks that saving ahead keeps free

    # The node's loader of KV from elsewhere.
    peer_hit_tokens: int = 0
    store_hit_tokens: int = 0
    failed_loads: int = 0

    # The speculator.
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    # The chunk policy.
    prefill_headroom: PrefillHeadroom | None = None

    # The step gate.
    adapter_slots: AdapterSlotStatus | None = None
