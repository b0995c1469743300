"""Finds the blocks that a sequence can start from, on the device or in host memory.

A block that is evicted from the device is saved to the host tier, which is a second pool. Those
copies and the ones back are gathered into a swap, which holds both ends until it is done.
"""

from collections import deque
from typing import NamedTuple

from baton.core.hashes import BlockHashes, short_keys
from baton.core.kv import Fingerprint
from baton.core.messages import CacheNews
from baton.engine.block_pool import BlockPool
from baton.engine.sequence import Sequence
from baton.engine.step import Swap


class Found(NamedTuple):
    blocks: list[int]
    filled: int  # how many of them, from the first, hold the sequence's KV


class PrefixCache:
    def __init__(
        self, fingerprint: Fingerprint, blocks: int, host_blocks: int = 0, shares: bool = True
    ) -> None:
        """Unless it `shares`, it only keeps preempted sequences, for their own return."""
        self.fingerprint = fingerprint
        self.pool, self.host = BlockPool(blocks), BlockPool(host_blocks)
        self._shares = shares
        self._block_size = fingerprint.layout.block_size
        self._next_swap = Swap([], [])
        self._next_slots: list[int] = []  # of the blocks that it evicts, in that order
        self._swapping: deque[tuple[Swap, list[int]]] = deque()
        self._step_must_wait = False
        self.hit_tokens = self.host_hit_tokens = 0

    def take(self, sequence: Sequence, count: int, for_a_peer: bool = False) -> Found | None:
        """Holds `count` blocks for a sequence, or none.

        A peer that writes the rest has to compute the host tier's blocks anyway. It sends them
        beside the steps, whereas loading them would hold up every stream here.
        """
        pool, host = self.pool, self.host
        names = []
        for name in self._candidates(sequence, 0):
            if name not in pool.named and (for_a_peer or name not in host.named):
                break
            names.append(name)
        present = [pool.named[name] for name in names if name in pool.named]
        if count - sum(map(pool.is_held, present)) > pool.available:
            return None

        pool.hold(present)
        absent = {name: host.named[name] for name in names if name not in pool.named}
        host.hold(absent.values())
        fresh = self.allocate(count - len(present), for_a_peer)
        for block, (name, slot) in zip(fresh, absent.items(), strict=False):
            pool.name(block, name)
            pool.hold([block])
            self._next_swap.loads.append((slot, block))
            self._step_must_wait = True
        if not for_a_peer:
            self.hit_tokens += len(present) * self._block_size
            self.host_hit_tokens += len(absent) * self._block_size
        return Found([pool.named[name] for name in names] + fresh[len(absent) :], len(names))

    def allocate(self, count: int, for_a_peer: bool = False) -> list[int]:
        """What is evicted for a peer is dropped: no hand-off would load it, and this would wait."""
        evicted = self.pool.evict_for(count)
        blocks = self.pool.allocate(count)
        if evicted and self.host.total and not for_a_peer and self._save(evicted):
            self._step_must_wait = True
        return blocks

    def catch_up(self, sequence: Sequence) -> None:
        """Skips the blocks that another sequence has filled since this one got its own."""
        first, inside = divmod(sequence.computed, self._block_size)
        if inside:
            return
        for index, name in enumerate(self._candidates(sequence, first), first):
            if (block := self.pool.named.get(name)) is None:
                return
            self.pool.hold([block])
            self.pool.release([sequence.blocks[index]])
            sequence.blocks[index] = block
            sequence.blocks_told = min(sequence.blocks_told, index)
            sequence.take_up(sequence.computed + self._block_size)
            self.hit_tokens += self._block_size

    def publish(self, sequence: Sequence, is_preempted: bool = False) -> None:
        """Names the blocks that launched steps leave full: whoever reads them comes no sooner."""
        full = min(sequence.computed, len(sequence.token_ids)) // self._block_size
        if full > sequence.blocks_named and (self._shares or (is_preempted and self.host.total)):
            blocks = range(sequence.blocks_named, full)
            for index, name in zip(blocks, self._hashes(sequence, blocks), strict=True):
                self.pool.name(sequence.blocks[index], name)
            sequence.blocks_named = full

    def reset(self) -> None:
        self.pool.forget_names()
        self.host.forget_names()

    def contents(self) -> CacheNews:
        return CacheNews(
            short_keys({*self.pool.named, *self.host.named} if self._shares else ()), ()
        )

    def take_news(self) -> CacheNews | None:
        pool, host = self.pool, self.host
        if not (pool.touched or host.touched):
            return None
        touched, pool.touched, host.touched = pool.touched | host.touched, set(), set()
        here = {name for name in touched if name in pool.named or name in host.named}
        return CacheNews(short_keys(here), short_keys(touched - here)) if self._shares else None

    def _candidates(self, sequence: Sequence, first: int) -> list[bytes]:
        """The last token is always computed, since the next one is drawn from it."""
        if not sequence.may_skip or not (self._shares or sequence.preemptions):
            return []
        return self._hashes(
            sequence, range(first, (len(sequence.token_ids) - 1) // self._block_size)
        )

    def _hashes(self, sequence: Sequence, blocks: range) -> list[bytes]:
        sequence.hashes = sequence.hashes or BlockHashes(self.fingerprint, sequence.request)
        return sequence.hashes.of(sequence.token_ids, blocks)

    # The copies between the tiers.

    @property
    def is_swapping(self) -> bool:
        return bool(self._swapping) or any(self._next_swap)

    def take_swap(self) -> Swap | None:
        """It has to be started before the next step."""
        if not any(self._next_swap):
            return None
        swap = self._next_swap
        self._swapping.append((swap, self._next_slots))
        self._next_swap, self._next_slots = Swap([], []), []
        return swap

    def step_must_wait(self) -> bool:
        """Whether the step that is being made could touch a block of a swap. Asked once a step."""
        must_wait, self._step_must_wait = self._step_must_wait, False
        return must_wait

    def swapped(self) -> None:
        (saves, loads), slots = self._swapping.popleft()
        self.pool.release([block for block, _ in saves] + [block for _, block in loads])
        self.host.release([slot for slot, _ in loads] + slots[::-1])

    def _save(self, evicted: list[tuple[int, bytes]]) -> bool:
        """With too little room, it keeps those that were evicted last: the starts of prompts.

        Those that the host has already count as saved now, or a prompt's start would go first.
        """
        host = self.host
        evicted = evicted[max(len(evicted) - host.available, 0) :]
        host.hold(host.named[name] for _, name in evicted if name in host.named)
        unsaved = [(block, name) for block, name in evicted if name not in host.named]
        host.evict_for(len(unsaved))
        # Tails are evicted first, so this way adjacent blocks get adjacent slots.
        for (block, name), slot in zip(unsaved, host.allocate(len(unsaved))[::-1], strict=True):
            host.name(slot, name)
            self.pool.hold([block])
            self._next_swap.saves.append((block, slot))
        slots = [host.named[name] for _, name in evicted]
        if any(self._next_swap):
            self._next_slots += slots
        else:
            host.release(slots[::-1])
        return bool(unsaved)
