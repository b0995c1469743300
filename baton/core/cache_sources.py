"""Where the KV of a prompt's tokens came from."""

from dataclasses import dataclass
from enum import StrEnum


class CacheSource(StrEnum):
    """What supplied a token's KV to the node that computed the prompt, from fastest to slowest."""

    DEVICE = "device"
    HOST = "host"
    PEER = "peer"
    STORE = "store"
    COMPUTED = "computed"


@dataclass(frozen=True, slots=True)
class CacheHits:
    """The tokens of a prompt that no node had to compute, by source."""

    device: int = 0
    host: int = 0
    peer: int = 0
    store: int = 0

    @property
    def total(self) -> int:
        return self.device + self.host + self.peer + self.store

    def by_source(self, num_tokens: int) -> dict[CacheSource, int]:
        """Divides a prompt of `num_tokens` among all sources."""
        counts = self.device, self.host, self.peer, self.store, num_tokens - self.total
        return dict(zip(CacheSource, counts, strict=True))


NO_HITS = CacheHits()


class TokenSources:
    """Records which positions of one sequence were loaded or computed. The device had the others.

    A position that got its KV twice, as after a preemption, counts for the slower source.
    """

    __slots__ = ("_positions",)

    def __init__(self) -> None:
        self._positions: dict[CacheSource, int] = {}  # as bit masks

    def add(self, source: CacheSource, start: int, end: int) -> None:
        """Notes that `source` has supplied the KV from position `start` up to `end`."""
        self._positions[source] = self._positions.get(source, 0) | _mask(start, end)

    def hits(self, num_tokens: int) -> CacheHits:
        """Counts the first `num_tokens` positions, all of which must have their KV by now."""
        remaining, counts = _mask(0, num_tokens), {}
        for source in reversed(CacheSource):
            own = remaining if source is CacheSource.DEVICE else self._positions.get(source, 0)
            counts[source.value] = (own & remaining).bit_count()
            remaining &= ~own
        del counts[CacheSource.COMPUTED]
        return CacheHits(**counts)


def _mask(start: int, end: int) -> int:
    return (1 << end) - (1 << start)
