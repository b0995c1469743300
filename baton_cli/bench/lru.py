"""A plain LRU cache of prefixes: the baseline for placement. It shares no code with a node."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from baton_cli.planner.traces import TracedRequest
from baton_cli.planner.workload import TOKENS_PER_PREFIX_ID


class LruPrefixCache(OrderedDict[int, None]):
    """The keys of at most `capacity` blocks, the least recently used first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def insert(self, keys: Sequence[int]) -> tuple[int, ...]:
        """Caches a prompt's blocks, so that its end is evicted first. Returns the evicted keys."""
        for key in reversed(keys):
            self[key] = None
            self.move_to_end(key)
        return tuple(self.popitem(last=False)[0] for _ in range(len(self) - self._capacity))


def lru_hit_tokens(trace: Iterable[TracedRequest], capacity_tokens: int) -> int:
    """Counts the hits of one cache. As on a node, a partial block or a last token misses."""
    block_size = TOKENS_PER_PREFIX_ID
    cache, hit_blocks = LruPrefixCache(capacity_tokens // block_size), 0
    for request in trace:
        reusable = request.prefix_ids[: (request.prompt_tokens - 1) // block_size]
        hit_blocks += len(list(takewhile(cache.__contains__, reusable)))
        cache.insert(request.prefix_ids[: request.prompt_tokens // block_size])
    return hit_blocks * block_size
