"""Keeps the KV of the sequences that a drain has evicted, while they move to other nodes."""

from collections.abc import Iterable
from typing import NamedTuple

from baton.core.liveness import MOVE_TIMEOUT_S
from baton.core.messages import Abort, KeptKV
from baton.engine.sequence import Sequence
from baton.kv_cache.pinning import PinnedPrefix, PrefixPinner
from baton.node.event_bus import EventBus
from baton.node.events import PeerLost, Tick
from baton.node.internal_events import EvictRequests

# A node that takes over a generating sequence computes at most this many blocks of it.
_TAIL_BLOCKS = 2


class _Kept(NamedTuple):
    prefix: PinnedPrefix
    deadline_s: float


class MoveKeeper:
    """Pins each sequence's KV until its router aborts it or is lost, or for `MOVE_TIMEOUT_S`.

    The next node gets that KV by an ordinary peer read. A node that leaves exits only when it
    holds no block, so it stays for those reads.
    """

    def __init__(self, pinner: PrefixPinner, block_size: int) -> None:
        self._pinner = pinner
        self._block_size = block_size
        self._now_s = 0.0
        self._kept: dict[tuple[str, int], dict[int, _Kept]] = {}  # by router, attempt and choice

    def register(self, bus: EventBus) -> None:
        bus.on_message(Abort, self._on_abort)
        bus.on_event(PeerLost, self._on_peer_lost)
        bus.on_event(EvictRequests, self._on_evict)
        bus.on_event(Tick, self._on_tick)

    def keep(self, router: str, attempt: int, sequences: Iterable[Sequence]) -> tuple[KeptKV, ...]:
        """Pins the KV of those sequences that should move. The caller must then release them all.

        One that has less than half of its KV, as after a preemption, is left to be replayed.
        """
        kept = {}
        for sequence in filter(_can_skip_prefix, sequences):
            prefix = self._pinner.pin(sequence)
            missing_blocks = len(sequence.token_ids) // self._block_size - prefix.num_blocks
            if missing_blocks <= max(prefix.num_blocks, _TAIL_BLOCKS):
                kept[sequence.request.choices[0]] = _Kept(prefix, self._now_s + MOVE_TIMEOUT_S)
            else:
                self._pinner.unpin(prefix)
        if kept:
            self._kept[router, attempt] = kept
        return tuple(KeptKV(choice, each.prefix.num_blocks) for choice, each in kept.items())

    def _on_abort(self, router: str, abort: Abort) -> None:
        if (router, abort.attempt) in self._kept:
            self._release((router, abort.attempt), abort.choice)

    def _on_peer_lost(self, event: PeerLost) -> None:
        for key in [key for key in self._kept if key[0] == event.peer]:
            self._release(key)

    def _on_evict(self, event: EvictRequests) -> None:
        """A pause waits until no block is held, and no request is placed during it."""
        for key in () if event.keeps_kv else list(self._kept):
            self._release(key)

    def _on_tick(self, tick: Tick) -> None:
        self._now_s += tick.elapsed_s
        for key, kept in list(self._kept.items()):
            if any(each.deadline_s <= self._now_s for each in kept.values()):
                self._release(key)

    def _release(self, key: tuple[str, int], choice: int | None = None) -> None:
        """Releases one choice of an attempt, or all of them."""
        kept = self._kept[key]
        for each in [each for each in kept if choice in (each, None)]:
            self._pinner.unpin(kept.pop(each).prefix)
        if not kept:
            del self._kept[key]


def _can_skip_prefix(sequence: Sequence) -> bool:
    """Whether another node could go on from the sequence's KV, with no prompt output missing."""
    params = sequence.request.params
    has_prompt_outputs = params.prompt_logprobs is not None or params.pooling is not None
    has_tokens = len(sequence.token_ids) > sequence.request.prompt_len
    return not sequence.released and (has_tokens or not has_prompt_outputs)
