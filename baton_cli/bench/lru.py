"""A plain LRU cache of prefixes: the baseline for placement. It shares no code with a node."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import count, islice, takewhile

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


def lru_hit_tokens(
    trace: Iterable[TracedRequest], capacity_tokens: int, block_size: int, keeps_answers: bool
) -> int:
    """Counts the hits of one cache. As on a node, a partial block or a last token misses.

    A trace does not show which prompt repeats an answer, so answers take room and never hit.
    """
    cache, hit_blocks = LruPrefixCache(capacity_tokens // block_size), 0
    unused_keys = count(-1, -1)
    for request in trace:
        ids, length = request.prefix_ids, request.prompt_tokens
        last_tokens = range(
            block_size - 1, min(length, len(ids) * TOKENS_PER_PREFIX_ID), block_size
        )
        keys = [abs(hash((ids[at // TOKENS_PER_PREFIX_ID], at))) for at in last_tokens]
        hit_blocks += len(list(takewhile(cache.__contains__, keys[: (length - 1) // block_size])))
        stored_tokens = length + (request.output_tokens - 1) * keeps_answers
        cache.insert([*keys, *islice(unused_keys, stored_tokens // block_size - len(keys))])
    return hit_blocks * block_size
