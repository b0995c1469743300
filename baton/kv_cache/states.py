"""Keeps the recurrent states of sequences, and saves those that later requests will need.

A state stands at a block border that no later step starts before, so no step has to be undone. A
sequence rewrites its own state in place. To save that state, it gives it to the prefix cache and
takes new blocks for the next one, so nothing is copied.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from baton.core.cache_kinds import MIN_PARTING_BLOCKS
from baton.core.kv import KVLayout
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.block_table import CacheableSequence, NewBlocks, SpanBlocks, StateTable
from baton.kv_cache.prefix_cache import PrefixCache, PrefixMatch


class StateKeeper:
    """The part of `KVCacheManager` for the groups of recurrent layers, which all move together."""

    def __init__(
        self,
        layout: KVLayout,
        pool: BlockPool,
        prefix_cache: PrefixCache,
        allocate: Callable[[int], list[int]],
    ) -> None:
        self._layout = layout
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._allocate = allocate
        self._kinds = layout.state_groups
        self._state_blocks = layout.state_blocks
        self._log_blocks = layout.sequence_state_blocks - layout.state_blocks
        # The states that the next step writes and saves, by the hash of their last block. A step
        # computes its spans side by side, so only the step after it can read them.
        self._saving: dict[bytes, list[int]] = {}
        # The shared states that each step is the last to read: those in flight, and then the next.
        self._last_reads: deque[list[int]] = deque([[]])

    # A sequence's state, from first to last.

    def num_own_blocks(self, sequence: CacheableSequence) -> int:
        """Returns the blocks of a state and a log, for the sequence and for each of its forks."""
        return (1 + sequence.num_forks) * self._layout.sequence_state_blocks

    def new_table(
        self, sequence: CacheableSequence, match: PrefixMatch, is_cached: bool, new: Iterator[int]
    ) -> StateTable:
        """Takes `num_own_blocks` from `new`. If `is_cached`, the state at the match is held."""
        state, *forks = (self._empty_table(new) for _ in range(1 + sequence.num_forks))
        state.index, state.forks = match.num_blocks, forks
        if is_cached:
            self._read_cached(sequence, state)
        self.note_parting(state, match)
        return state

    def note_parting(self, state: StateTable, match: PrefixMatch) -> None:
        """Plans to save a state where the sequence parts from a prompt that left none there."""
        if match.num_seen_blocks >= match.num_blocks + MIN_PARTING_BLOCKS:
            state.parting = match.num_seen_blocks

    def skip_to(self, sequence: CacheableSequence, state: StateTable, index: int) -> None:
        """Has the sequence go on from the cached state at this border."""
        if len(self._last_reads) > 1:
            self._last_reads[-2] += state.shared
        else:
            self._pool.release(state.shared)
        state.index, state.is_synced = index, False
        self._read_cached(sequence, state)
        self._pool.hold(state.shared)

    def fork(self, parent: StateTable) -> StateTable:
        """Returns the next choice's table. It shares the state, and will copy the log."""
        state = parent.forks.pop()
        state.index, state.shared, state.log_source = parent.index, parent.current, parent.log
        state.cached_hashes = list(parent.cached_hashes)
        self._pool.hold(state.shared + parent.log)
        return state

    def save_received(self, sequence: CacheableSequence, state: StateTable) -> None:
        """Saves the state that a peer has sent."""
        if block_hash := self._give_up_own(sequence, state):
            self._prefix_cache.cache_state(block_hash, state.shared)

    def save_last(self, sequence: CacheableSequence, state: StateTable) -> None:
        """Saves the state of a sequence that gets no further step."""
        if block_hash := self._unsaved_hash(sequence, state):
            state.cached_hashes.append(block_hash)
            self._prefix_cache.cache_state(block_hash, state.own)

    # Steps.

    def max_chunk(self, sequence: CacheableSequence, state: StateTable, size: int) -> int:
        """Ends a chunk where a state is to be saved. Returns 0 if the next step saves it anyway."""
        to_parting = state.parting * self._layout.block_size - sequence.num_computed_tokens
        if to_parting <= 0 or not self._prefix_cache.is_enabled:
            return size
        if self._prefix_cache.hash_before(sequence, state.parting) in self._saving:
            return 0
        stops_there = state.parting == self._prefix_cache.last_state_index(sequence)
        if stops_there or self._pool.available < self._state_blocks:
            return size
        return min(size, to_parting)

    def max_length(self, sequence: CacheableSequence) -> int:
        """Returns the end of the positions that the log has room for, until more are known."""
        layout = self._layout
        return self._prefix_cache.last_state_index(sequence) * layout.block_size + layout.log_tokens

    def schedule_span(
        self, sequence: CacheableSequence, state: StateTable, copies: list[tuple[int, int]]
    ) -> SpanBlocks:
        """Moves the state as far as it may go. Adds the step's block copies to `copies`."""
        block_size, source_index = self._layout.block_size, state.index
        updates = () if state.is_synced else self._sync(state, copies)
        reached = sequence.num_computed_tokens // block_size
        if reached > source_index:
            state.index = min(reached, self._prefix_cache.last_state_index(sequence))
        if state.index > source_index:
            if state.shared:
                self._last_reads[-1] += state.shared
                state.shared, state.is_synced = [], False
            is_wanted = state.index in (state.parting, self._prompt_index(sequence))
            if is_wanted and (block_hash := self._give_up_own(sequence, state)):
                self._saving[block_hash] = state.shared
        return SpanBlocks(updates, source_index * block_size, state.index * block_size)

    def close_step(self) -> None:
        """Notes that the next step has all its spans."""
        for block_hash, blocks in self._saving.items():
            self._prefix_cache.cache_state(block_hash, blocks)
        self._saving.clear()
        self._last_reads.append([])

    def finish_step(self) -> None:
        self._pool.release(self._last_reads.popleft())

    # The hand-off. Each group sends its part of the state, and then its part of the log.

    def first_blocks(self, state: StateTable) -> list[int]:
        """Returns the first block that a peer has to send in each group."""
        lacks_state = state.index and not state.shared
        return [0 if lacks_state else kind.state_blocks for kind in self._kinds]

    def hand_off_blocks(self, state: StateTable, first_blocks: Sequence[int]) -> list[list[int]]:
        """Returns each group's blocks, from its first on."""
        parts = zip(self._states(state.current), self._logs(state.log), first_blocks, strict=True)
        return [(own + log)[first:] for own, log, first in parts]

    def _empty_table(self, new: Iterator[int]) -> StateTable:
        own = list(islice(new, self._state_blocks))
        return StateTable(own, list(islice(new, self._log_blocks)))

    def _read_cached(self, sequence: CacheableSequence, state: StateTable) -> None:
        """Makes the cached state at the table's index its source."""
        cache = self._prefix_cache
        state.cached_hashes.append(block_hash := cache.hash_before(sequence, state.index))
        state.shared = [self._pool.by_hash[key] for key in cache.keys_of_state(block_hash)]

    def _prompt_index(self, sequence: CacheableSequence) -> int:
        request = sequence.request
        return self._prefix_cache.state_index_at(len(request.token_ids), request.prompt_len)

    def _unsaved_hash(self, sequence: CacheableSequence, state: StateTable) -> bytes | None:
        """Returns the hash for the sequence's own state, unless there is nothing to save."""
        if state.shared or not state.index:
            return None
        block_hash = self._prefix_cache.hash_before(sequence, state.index)
        is_saved = block_hash in self._saving or self._prefix_cache.has_state(block_hash)
        return None if is_saved else block_hash

    def _give_up_own(self, sequence: CacheableSequence, state: StateTable) -> bytes | None:
        """Makes the sequence's own state a shared one, if there is room for another of its own.

        Returns the hash to cache it under.
        """
        ends_with_prompt = sequence.prefill_only or sequence.num_forks
        is_last = ends_with_prompt and state.index == self._prompt_index(sequence)
        num_new = 0 if is_last else self._state_blocks
        if not self._prefix_cache.is_enabled or num_new > self._pool.available:
            return None
        if block_hash := self._unsaved_hash(sequence, state):
            state.shared, state.own, state.is_synced = state.own, self._allocate(num_new), False
            state.cached_hashes.append(block_hash)
        return block_hash

    def _sync(self, state: StateTable, copies: list[tuple[int, int]]) -> tuple[NewBlocks, ...]:
        """Returns the runner's table for each group."""
        if state.log_source:  # the step takes over the hold on it
            copies += zip(state.log_source, state.log, strict=True)
        state.log_source, state.is_synced = [], True
        sources, targets = self._states(state.current), self._states(state.own or state.shared)
        tables = zip(sources, targets, self._logs(state.log), strict=True)
        return tuple(
            NewBlocks(group, 0, list(chain(*parts)))
            for group, parts in enumerate(tables, len(self._layout.token_groups))
        )

    def _states(self, blocks: list[int]) -> list[list[int]]:
        rest = iter(blocks)
        return [list(islice(rest, kind.state_blocks)) for kind in self._kinds]

    def _logs(self, blocks: list[int]) -> list[list[int]]:
        rest = iter(blocks)
        return [list(islice(rest, kind.log_blocks)) for kind in self._kinds]
