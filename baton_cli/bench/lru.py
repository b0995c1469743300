"""A plain LRU cache of prefixes: the yardstick for placement. It shares no code with a node."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from baton_cli.planner.traces import TracedRequest
from baton_cli.planner.workload import TOKENS_PER_PREFIX_ID


class Lru:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._keys: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._keys)

    def hits(self, keys: Sequence[int]) -> int:
        return len(list(takewhile(self._keys.__contains__, keys)))

    def use(self, keys: Sequence[int]) -> tuple[int, ...]:
        """Returns the keys that it evicts. A prompt's start outlives its end."""
        for key in reversed(keys):
            self._keys[key] = None
            self._keys.move_to_end(key)
        return tuple(self._keys.popitem(last=False)[0] for _ in range(len(self) - self._capacity))


def hit_tokens(trace: Iterable[TracedRequest], capacity_tokens: int) -> int:
    """As on a node, only whole pieces are kept, and a prompt's last token is always computed."""
    cache, hits = Lru(capacity_tokens // TOKENS_PER_PREFIX_ID), 0
    for request in trace:
        hits += cache.hits(
            request.prefix_ids[: (request.prompt_tokens - 1) // TOKENS_PER_PREFIX_ID]
        )
        cache.use(request.prefix_ids[: request.prompt_tokens // TOKENS_PER_PREFIX_ID])
    return hits * TOKENS_PER_PREFIX_ID
