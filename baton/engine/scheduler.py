"""Decides which tokens each step computes. It knows no phases, tensors or clock."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from baton.core.node import Limits, Room
from baton.core.request import FinishReason, Token
from baton.core.units import ceil_div
from baton.engine.block_pool import BlockPool
from baton.engine.sequence import Sequence
from baton.engine.step import Join, Span, Step, StepResult

# One step runs while the next waits behind it, so the device never waits for the scheduler.
MAX_STEPS_IN_FLIGHT = 2


@dataclass(frozen=True, slots=True)
class Reservation:
    """A row and blocks, set aside for a sequence. It ends in `add` or in `cancel`."""

    row: int
    blocks: tuple[int, ...]


class Sample(NamedTuple):
    sequence: Sequence
    token: Token
    position: int  # in the answer
    finish_reason: FinishReason | None


class Scheduler:
    def __init__(self, pool: BlockPool, block_size: int, limits: Limits) -> None:
        self.pool = pool
        self._block_size = block_size
        self._token_budget = limits.max_num_batched_tokens
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._joins: dict[int, Join] = {}
        self._in_flight: deque[tuple[Step, list[Sequence]]] = deque()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.preempted: deque[Sequence] = deque()
        self.computed_tokens = 0
        self.preemptions = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def room(self) -> Room:
        # Newcomers must not take the blocks that a preempted sequence is waiting for.
        return Room(0, 0) if self.preempted else Room(len(self._free_rows), self.pool.free)

    def reserve(self, num_blocks: int) -> Reservation | None:
        """Takes a row and all the blocks, or nothing."""
        room = self.room
        if not room.sequences or room.blocks < num_blocks:
            return None
        return Reservation(self._free_rows.pop(), tuple(self.pool.allocate(num_blocks)))

    def cancel(self, reservation: Reservation) -> None:
        self._free_rows.append(reservation.row)
        self.pool.release(reservation.blocks)

    def add(self, sequence: Sequence, reservation: Reservation, computed: int = 0) -> None:
        """Starts a sequence on blocks that hold the KV of its first `computed` tokens."""
        sequence.row = reservation.row
        sequence.blocks = list(reservation.blocks)
        sequence.computed = computed
        self._joins[sequence.row] = Join(sequence.row, sequence.params)
        self.running[sequence] = None

    def release(self, sequence: Sequence) -> None:
        """The one way out for an added sequence. Its blocks outlive the steps that use them."""
        if sequence.released:
            return
        sequence.released = True
        if sequence in self.running:
            del self.running[sequence]
        else:
            self.preempted.remove(sequence)
        self._free_rows.append(sequence.row)  # steps run in order, so a row is free at once
        if not sequence.steps_in_flight:
            self._drop_blocks(sequence)

    def schedule(self) -> Step | None:
        if len(self._in_flight) == MAX_STEPS_IN_FLIGHT or not self._grow():
            return None
        self._resume()

        # Sequences that lack a single token go first: a long prompt never stalls a stream.
        wanting = [(sequence, wanted) for sequence in self.running if (wanted := sequence.wanted)]
        wanting.sort(key=lambda pair: pair[1] > 1)
        budget = self._token_budget
        sequences: list[Sequence] = []
        spans: list[Span] = []
        for sequence, wanted in wanting:
            if not budget:
                break
            size = min(wanted, budget)
            budget -= size
            place = 0 if size == 1 < wanted else len(spans)  # the budget's last token is a single
            sequences.insert(place, sequence)
            spans.insert(place, self._advance(sequence, size, samples=size == wanted))
        if not spans:
            return None

        step = Step(tuple(self._joins.values()), tuple(spans))
        self._joins.clear()
        self._in_flight.append((step, sequences))
        self.computed_tokens += self._token_budget - budget
        return step

    def finish(self, step: Step, result: StepResult) -> list[Sample]:
        """Applies the result of the oldest step in flight, and releases the sequences it ends."""
        oldest, sequences = self._in_flight.popleft()
        assert step is oldest, "steps finish in the order they were scheduled"
        samples = []
        for sequence, span, tokens in zip(sequences, step.spans, result, strict=True):
            sequence.unseen -= span.samples
            for token in tokens:
                if sequence.released:
                    break
                position = len(sequence.token_ids) - sequence.prompt_len
                reason = sequence.append(token.id)
                samples.append(Sample(sequence, token, position, reason))
                if reason:
                    self.release(sequence)
            sequence.steps_in_flight -= 1
            if sequence.released and not sequence.steps_in_flight:
                self._drop_blocks(sequence)
        return samples

    def _missing_blocks(self, sequence: Sequence) -> int:
        return ceil_div(sequence.known, self._block_size) - len(sequence.blocks)

    def _grow(self) -> bool:
        """Gives running sequences blocks for all they know, at the cost of the youngest.

        False means that the steps in flight must finish first: they may free enough blocks, and
        until then no victim's blocks could be reused.
        """
        for sequence in [s for s in self.running if self._missing_blocks(s) > 0 and s.wanted]:
            while sequence in self.running and self._missing_blocks(sequence) > self.pool.free:
                if self._in_flight:
                    return False
                self._preempt(next(reversed(self.running)))
            if sequence in self.running:
                sequence.blocks += self.pool.allocate(self._missing_blocks(sequence))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._drop_blocks(sequence)
        sequence.computed = 0
        sequence.preemptions += 1
        self.preemptions += 1
        self.preempted.appendleft(sequence)

    def _resume(self) -> None:
        while self.preempted and self._missing_blocks(self.preempted[0]) <= self.pool.free:
            sequence = self.preempted.popleft()
            sequence.blocks = self.pool.allocate(self._missing_blocks(sequence))
            self.running[sequence] = None

    def _drop_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.blocks_told = [], 0

    def _advance(self, sequence: Sequence, size: int, samples: bool) -> Span:
        start, told = sequence.computed, sequence.blocks_told
        sequence.computed += size
        sequence.blocks_told = len(sequence.blocks)
        sequence.unseen += samples
        sequence.steps_in_flight += 1
        if start < sequence.prompt_len:
            sequence.computed_prompt_tokens += min(size, sequence.prompt_len - start)
        token_ids = sequence.token_ids[start : start + size]
        return Span(sequence.row, start, size, token_ids, told, sequence.blocks[told:], samples)
