"""The data that asks for KV from outside a node: from a peer, or from the store."""

from collections.abc import Iterable
from dataclasses import dataclass

from baton.core.rates import STORE

DEFAULT_LOAD_TIMEOUT_S = 10.0


@dataclass(frozen=True, slots=True)
class PrefixSource:
    """A place that may have more of a request's prefix than the node that computes it."""

    name: str  # a peer's incarnation, or `STORE`
    num_tokens: int  # the end of the prefix to load, at most
    timeout_s: float = DEFAULT_LOAD_TIMEOUT_S  # after which the node goes on without this source


@dataclass(frozen=True, slots=True)
class WantedPrefix:
    """A prefix that a node has only in part. A source supplies it up to any block that it can."""

    hashes: tuple[bytes, ...]  # of all its blocks
    # For each cache group. The node has all that it needs of the blocks before that one.
    first_blocks: tuple[int, ...]

    @property
    def start(self) -> int:
        """The block from which the node can go on without a source."""
        return min(self.first_blocks)


def expected_tokens(sources: Iterable[PrefixSource]) -> int:
    """Returns the prefix that the sources are known to have. Nobody knows what the store has."""
    return max((source.num_tokens for source in sources if source.name != STORE), default=0)
