"""Keeps the books of the copies between the pool and the host tier, which is a second pool.

Copies are gathered into a swap, which holds both ends until it is done.
"""

from collections import deque
from typing import NamedTuple

from baton.core.units import ceil_div
from baton.engine.step import Swap
from baton.kv_cache.block_pool import BlockPool

_PORTIONS = 8  # that the spare blocks are saved in, so that a load never waits for long behind one


class SwapPolicy(NamedTuple):
    spare_blocks: int = 0  # to keep free by saving ahead of need, so that no step waits for a save
    shortest_tokens: int = 0  # a shorter preempted sequence is cheaper to compute again


class Swaps:
    def __init__(self, pool: BlockPool, host: BlockPool, spare_blocks: int) -> None:
        self._pool, self._host = pool, host
        self._spare_blocks = min(spare_blocks, host.total // 4)
        self._portion = ceil_div(self._spare_blocks, _PORTIONS)
        self._next = Swap([], [])
        self._next_slots: list[int] = []  # of the blocks that it evicts, in that order
        self._under_way: deque[tuple[Swap, list[int]]] = deque()
        self._step_must_wait = False

    @property
    def is_busy(self) -> bool:
        return bool(self._under_way) or any(self._next)

    @property
    def most_spare(self) -> int:
        """Saving ahead frees whole portions, but never more blocks than this."""
        return min(self._spare_blocks + self._portion, self._pool.available // 3)

    def spare_among(self, available: int) -> int:
        """How many of the blocks that nobody holds should be free. Most always stay cached."""
        return min(self._spare_blocks, available // 3)

    def load(self, slots: list[int], blocks: list[int]) -> None:
        """For the next step. It takes over the caller's hold on the slots."""
        self._pool.hold(blocks)
        self._next.loads.extend(zip(slots, blocks, strict=True))
        self._step_must_wait = True

    def allocate(self, count: int) -> list[int]:
        """Takes blocks for the next step, and saves those that have to be evicted for it."""
        evicted = self._pool.evict_for(count)
        blocks = self._pool.allocate(count)
        if evicted and self._host.total and self._save(evicted):
            self._step_must_wait = True
        return blocks

    def take(self) -> Swap | None:
        """It has to be started before the next step."""
        if not any(self._next):
            return None
        swap = self._next
        self._under_way.append((swap, self._next_slots))
        self._next, self._next_slots = Swap([], []), []
        return swap

    def take_ahead(self) -> Swap | None:
        """If the link is idle, it saves the next blocks to be evicted. No step waits for that."""
        pool = self._pool
        while not self.is_busy and pool.free < self.spare_among(pool.available):
            evicted = pool.take_oldest(min(self._portion, self.most_spare - pool.free))
            self._save(evicted)
            pool.release([block for block, _ in evicted])
        return self.take()

    def step_must_wait(self) -> bool:
        """Whether the step that is being made could touch a block of a swap. Asked once a step."""
        must_wait, self._step_must_wait = self._step_must_wait, False
        return must_wait

    def finish(self) -> None:
        """The oldest swap is done."""
        (saves, loads), slots = self._under_way.popleft()
        self._pool.release([block for block, _ in saves] + [block for _, block in loads])
        self._host.release([slot for slot, _ in loads] + slots[::-1])

    def _save(self, evicted: list[tuple[int, bytes]]) -> bool:
        """With too little room, it keeps those that were evicted last: the starts of prompts.

        Those that the host has already count as saved now, or a prompt's start would go first.
        """
        host = self._host
        evicted = evicted[max(len(evicted) - host.available, 0) :]
        host.hold(host.by_hash[name] for _, name in evicted if name in host.by_hash)
        unsaved = [(block, name) for block, name in evicted if name not in host.by_hash]
        host.evict_for(len(unsaved))
        # Tails are evicted first, so this way adjacent blocks get adjacent slots.
        for (block, name), slot in zip(unsaved, host.allocate(len(unsaved))[::-1], strict=True):
            host.name(slot, name)
            self._next.saves.append((block, slot))
        self._pool.hold(block for block, _ in unsaved)
        slots = [host.by_hash[name] for _, name in evicted]
        if any(self._next):
            self._next_slots += slots
        else:
            host.release(slots[::-1])
        return bool(unsaved)
