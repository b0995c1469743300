"""The `cache` of /requests/{id}: where a prompt's KV came from, and why reuse ended."""

from dataclasses import dataclass
from enum import StrEnum

from baton.core.cache_sources import CacheSource


class MissReason(StrEnum):
    """Why a prompt's next block was computed."""

    NEW = "new"  # no earlier request had it
    DIVERGED = "diverged"  # an earlier prompt went on with other tokens there
    EVICTED = "evicted"  # an earlier request had it, and no node did any longer
    PLACED_ELSEWHERE = "placed_elsewhere"  # another node had it
    WEIGHTS_CHANGED = "weights_changed"  # an earlier request had it, with other weights


@dataclass(frozen=True, slots=True)
class CacheMiss:
    """Why reuse ended, and at which position of the prompt."""

    reason: MissReason
    at_token: int


@dataclass(frozen=True, slots=True)
class CacheReport:
    """A prompt's tokens by source. It has no miss if a cache could not have supplied more."""

    tokens: dict[CacheSource, int]
    miss: CacheMiss | None
