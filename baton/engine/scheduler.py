"""Decides which tokens each step computes. It knows no phases, tensors or clock."""

from collections import deque
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

from baton.core.node import FreeCapacity, Limits
from baton.core.request import Token
from baton.core.units import ceil_div
from baton.engine.chunk_sizer import ChunkSizer
from baton.engine.outcomes import (
    FirstTokens,
    PromptOutputReady,
    SampledToken,
    SequenceFailed,
    SequenceOutcome,
)
from baton.engine.sequence import Sequence
from baton.engine.speculation.speculator import Speculator
from baton.engine.step import SHORT_SPAN, EncoderInput, NewSequence, Span, Step, StepResult
from baton.kv_cache.prefix_cache import PrefixCache

# One step runs while the next waits behind it, so the device never waits for the scheduler.
MAX_STEPS_IN_FLIGHT = 2

_NON_FINITE = (
    "the model computed non-finite values (NaN or infinity) for this request; its weights may be "
    "damaged, or in float16 it may have overflowed, which --dtype bfloat16 avoids"
)


@dataclass(frozen=True, slots=True)
class Reservation:
    """Rows and blocks, set aside. It ends in `add` or `cancel`."""

    rows: tuple[int, ...]
    blocks: tuple[int, ...]
    filled: int = 0  # how many of the blocks the prefix cache supplied


class Scheduler:
    def __init__(
        self,
        cache: PrefixCache,
        limits: Limits,
        speculator: Speculator | None = None,
        sizer: ChunkSizer | None = None,
    ) -> None:
        self.cache = cache
        self.sizer = sizer
        self._speculator = speculator
        self._most_spans = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        self._awaits_drafts = False  # until then, no one knows where their sequences stand
        self.pool = cache.pool
        self._block_size = cache.fingerprint.layout.block_size
        self._token_budget = limits.max_num_batched_tokens
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._joins: dict[int, NewSequence] = {}
        self._copies: list[tuple[int, int]] = []
        self._inlays: list[EncoderInput] = []
        self._unprepared: list[Sequence] = []
        self._in_flight: deque[tuple[Step, tuple[Sequence, ...]]] = deque()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.preempted: deque[Sequence] = deque()
        self.computed_tokens = 0
        self.preemptions = 0
        self.started_sequences = 0
        self.non_finite_sequences = 0
        self.drafted_tokens = self.accepted_tokens = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def backlog_tokens(self) -> int:
        return sum(
            missing
            for s in self.running
            if (missing := s.num_known_tokens - s.num_computed_tokens) > 1
        )

    @property
    def room(self) -> FreeCapacity:
        # Newcomers must not take the blocks that a preempted sequence is waiting for.
        return (
            FreeCapacity(0, 0)
            if self.preempted
            else FreeCapacity(len(self._free_rows), self.pool.available)
        )

    def reserve(
        self, sequence: Sequence, num_blocks: int, num_rows: int = 1, for_a_peer: bool = False
    ) -> Reservation | None:
        """Takes all the rows and blocks, or nothing. The cache supplies the blocks that it has."""
        found = self.room.sequences >= num_rows and self.cache.take(
            sequence, num_blocks, for_a_peer
        )
        if not found:
            return None
        rows = tuple(self._free_rows.pop() for _ in range(num_rows))
        return Reservation(rows, tuple(found.blocks), found.filled)

    def cancel(self, reservation: Reservation) -> None:
        self._free_rows += reservation.rows
        self.pool.release(reservation.blocks)

    def add(self, sequence: Sequence, reservation: Reservation, computed: int = 0) -> None:
        """Starts a sequence. A peer may have filled its blocks, up to `computed` tokens."""
        sequence.row, *sequence.spare_rows = reservation.rows
        sequence.take(reservation.blocks)
        sequence.take_up(max(computed, reservation.filled * self._block_size))
        sequence.blocks_named = max(sequence.blocks_named, reservation.filled)
        self.cache.publish(sequence)
        self._joins[sequence.row] = NewSequence(sequence.row, sequence.request)
        self.started_sequences += 1
        self._run(sequence)

    def fork(self, prompt: Sequence) -> list[Sequence]:
        """Replaces a computed prompt with its choices, which share its full blocks."""
        full, rest = divmod(prompt.num_computed_tokens, self._block_size)
        choices = [prompt.branch(choice) for choice in prompt.request.choices]
        shared, last = prompt.blocks[:full], prompt.blocks[-1] if rest else None
        self.pool.hold(prompt.blocks * len(choices))
        spares, prompt.spare_blocks = prompt.spare_blocks, []
        self.release(prompt)
        rows = [self._free_rows.pop() for _ in choices]
        for sequence, row, block in zip(choices, rows, spares, strict=True):
            sequence.hashes, sequence.blocks_named = copy(prompt.hashes), prompt.blocks_named
            self.add(sequence, Reservation((row,), (*shared, block)), prompt.num_computed_tokens)
            sequence.borrowed = last
        return choices

    def take_unprepared(self) -> list[Sequence]:
        """The new and resumed sequences that get no step until their `is_prepared` is set."""
        unprepared, self._unprepared = self._unprepared, []
        return [sequence for sequence in unprepared if not sequence.released]

    def release(self, sequence: Sequence) -> None:
        """The one way out for an added sequence. Its blocks outlive the steps that use them."""
        if sequence.released:
            return
        sequence.released = True
        if sequence in self.running:
            del self.running[sequence]
            self.cache.publish(sequence)
        else:
            self.preempted.remove(sequence)
        # Steps run in order, so a row is free at once.
        self._free_rows += [*sequence.spare_rows, sequence.row]
        if not sequence.steps_in_flight:
            self._drop_blocks(sequence)

    def schedule(self) -> Step | None:
        if len(self._in_flight) == MAX_STEPS_IN_FLIGHT or self._awaits_drafts or not self._grow():
            return None
        self._resume()

        # Sequences that lack a single token go first: a long prompt never stalls a stream.
        wanting = [(sequence, wanted) for sequence in self.running if (wanted := sequence.wanted)]
        wanting.sort(key=lambda pair: pair[1] > 1)
        budget = self._token_budget
        shares: list[tuple[Sequence, Span]] = []
        draft_room = self._draft_room(sum(wanted for _, wanted in wanting))
        for sequence, wanted in wanting:
            if not budget:
                break
            size = 1
            if wanted > 1:
                if wanted > self._block_size:
                    self.cache.catch_up(sequence)
                    wanted = sequence.wanted
                if not (size := self._chunk(sequence, min(wanted, budget), shares)):
                    break
            budget -= size
            drafts = self._draft(sequence, draft_room) if draft_room > 0 and wanted == 1 else ()
            shares.append((sequence, self._advance(sequence, size, samples=size == wanted)))
            for draft in drafts:
                shares.append((sequence, draft))
                sequence.steps_in_flight += 1
                budget, draft_room, self._awaits_drafts = budget - 1, draft_room - 1, True
        if not shares:
            return None

        shares.sort(key=lambda share: share[1].size > SHORT_SPAN)
        sequences, spans = zip(*shares, strict=True)
        joins, copies = tuple(self._joins.values()), tuple(self._copies)
        step = Step(joins, spans, copies, self.cache.swaps.step_must_wait(), tuple(self._inlays))
        self._inlays.clear()
        self._copies.clear()
        self._joins.clear()
        self._in_flight.append((step, sequences))
        self.computed_tokens += self._token_budget - budget
        return step

    def finish(self, step: Step, result: StepResult) -> list[SequenceOutcome]:
        """Applies the result of the oldest step in flight, and releases the sequences it ends."""
        oldest, sequences = self._in_flight.popleft()
        assert step is oldest, "steps finish in the order they were scheduled"
        self.pool.release([source for source, _ in step.copies])
        non_finite = result.non_finite
        # In order of position, so that whoever wrote a block comes before those that read it.
        outcomes: list[SequenceOutcome] = [
            failed
            for index in sorted(non_finite, key=lambda index: step.spans[index].start)
            if not step.spans[index].is_draft
            for failed in self._fail_non_finite(sequences[index])
        ]
        outcomes += [
            PromptOutputReady(sequences[index], reading)
            for index, reading in result.readings.items()
            if not sequences[index].released
        ]
        for index, reason in result.failures.items():
            if not sequences[index].released:
                outcomes.append(SequenceFailed(sequences[index], reason))
                self.release(sequences[index])
        for index in result.deferred:
            self._defer(sequences[index], step.spans[index])
        drafted, accepted = self.drafted_tokens, self.accepted_tokens
        for index, (sequence, span) in enumerate(zip(sequences, step.spans, strict=True)):
            if (
                (tokens := result.tokens[index])
                and not sequence.released
                and (not span.is_draft or self._accept(sequence, span, result.guesses.get(index)))
            ):
                if index in non_finite:  # a draft, which matters only now that it is accepted
                    outcomes += self._fail_non_finite(sequence)
                else:
                    outcomes += self._take(sequence, tokens)
            self.drafted_tokens += span.is_draft
            sequence.steps_in_flight -= 1
            if sequence.released and not sequence.steps_in_flight:
                self._drop_blocks(sequence)
        if self._speculator and (drafts := self.drafted_tokens - drafted):
            streams = len(step.spans) - drafts
            self._speculator.learn(streams, drafts, self.accepted_tokens - accepted)
            self._awaits_drafts = False
        return outcomes

    def _chunk(self, prompt: Sequence, most: int, shares: list[tuple[Sequence, Span]]) -> int:
        """The sizer has its say if a stream waits for this step, or a fork in flight will."""
        if self.sizer and (
            (shares and shares[0][1].size == 1)
            or any(s.num_forks and s.unseen for s in self.running)
        ):
            return self.sizer.cut([span for _, span in shares], prompt.num_computed_tokens, most)
        return most

    def _draft_room(self, step_tokens: int) -> int:
        if not (self._speculator and step_tokens):
            return 0
        return min(self._speculator.room(step_tokens), self._most_spans - step_tokens)

    def _draft(self, sequence: Sequence, room: int) -> list[Span]:
        """Drafts take only blocks that are to be had without a preemption."""
        assert self._speculator
        drafts = self._speculator.draft(sequence, room)
        missing = ceil_div(sequence.num_known_tokens + len(drafts), self._block_size) - len(
            sequence.blocks
        )
        if missing > self.pool.available:
            return []
        sequence.blocks += self.cache.allocate(missing) if missing > 0 else []
        return drafts

    def _accept(self, sequence: Sequence, draft: Span, guess: int | None) -> bool:
        """If the draft is what was sampled, the step has computed it and sampled what follows.

        Noise depends only on the position, so that is what a step of its own would have sampled.
        """
        drafted = guess if draft.awaits_guess else draft.token_ids[0]
        if sequence.num_computed_tokens != draft.start or sequence.token_ids[-1] != drafted:
            return False
        sequence.num_computed_tokens += 1
        sequence.unseen += 1
        self.accepted_tokens += 1
        return True

    def _take(self, sequence: Sequence, tokens: tuple[Token, ...]) -> Iterator[SequenceOutcome]:
        if sequence.prefill_only:
            yield FirstTokens(sequence, tokens)
            return
        sequence.unseen -= 1
        for token in tokens:
            yield (sample := SampledToken.append(sequence, token))
            if sample.finish_reason:
                self.release(sequence)
                return

    def _defer(self, sequence: Sequence, span: Span) -> None:
        """Has a later step compute the last token again, and draw the next.

        That writes the same KV to the same place. A span that was launched behind this one took
        the discarded token as its input, and needs nothing undone.
        """
        if not sequence.released and span.start + span.size == len(sequence.token_ids):
            sequence.unseen = 0
            sequence.take_up(len(sequence.token_ids) - 1)

    def _fail_non_finite(self, sequence: Sequence) -> list[SequenceFailed]:
        """Ends a sequence that computed NaN or infinity, and takes its blocks out of the cache.

        Blocks are named before their step is done, and within a step a NaN spreads to earlier
        tokens too, as 0 * NaN. So a sequence that shares a block with one that has failed may be
        sound, and is worth another attempt.
        """
        is_first = self.pool.discarded.isdisjoint(sequence.blocks)
        self.cache.discard(sequence)
        if sequence.released:
            return []
        self.release(sequence)
        self.non_finite_sequences += 1
        return [SequenceFailed(sequence, _NON_FINITE, is_permanent=is_first, is_non_finite=True)]

    def _run(self, sequence: Sequence) -> None:
        self.running[sequence] = None
        if not sequence.is_prepared or sequence.lacks_tiles:
            sequence.is_prepared = False
            self._unprepared.append(sequence)

    def _missing_blocks(self, sequence: Sequence) -> int:
        return ceil_div(sequence.num_known_tokens, self._block_size) - len(sequence.blocks)

    def _grow(self) -> bool:
        """Gives running sequences blocks for all they know, at the cost of the youngest.

        False means that the steps and swaps in flight must finish first: they may free enough
        blocks, and until then no victim's blocks could be reused.
        """
        for sequence in [s for s in self.running if self._missing_blocks(s) > 0 and s.wanted]:
            while sequence in self.running and self._missing_blocks(sequence) > self.pool.available:
                if self._in_flight or self.cache.swaps.is_busy:
                    return False
                self._preempt(next(reversed(self.running)))
            if sequence in self.running:
                sequence.blocks += self.cache.allocate(self._missing_blocks(sequence))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.cache.publish(sequence, is_preempted=True)
        self._drop_blocks(sequence)
        sequence.num_computed_tokens = 0
        sequence.preemptions += 1
        self.preemptions += 1
        self.preempted.appendleft(sequence)

    def _resume(self) -> None:
        while self.preempted:
            sequence = self.preempted[0]
            needed = self._missing_blocks(sequence) + sequence.num_forks
            if not (found := self.cache.take(sequence, needed)):
                return
            sequence.take(found.blocks)
            sequence.take_up(found.filled * self._block_size)
            sequence.tiles = None  # it may now need pictures that it had passed, or never had
            self._run(self.preempted.popleft())

    def _drop_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks + sequence.spare_blocks)
        if sequence.borrowed is not None:
            self.pool.release([sequence.borrowed])
        sequence.blocks, sequence.spare_blocks, sequence.borrowed = [], [], None
        sequence.blocks_told = sequence.blocks_named = 0

    def _advance(self, sequence: Sequence, size: int, samples: bool) -> Span:
        start, told, continues = (
            sequence.num_computed_tokens,
            sequence.blocks_told,
            sequence.continues,
        )
        if sequence.borrowed is not None:  # from now on it is the step that holds it
            self._copies.append((sequence.borrowed, sequence.blocks[start // self._block_size]))
            sequence.borrowed = None
        sequence.num_computed_tokens += size
        sequence.blocks_told = len(sequence.blocks)
        sequence.unseen += samples
        sequence.steps_in_flight += 1
        if start < sequence.prompt_len:
            sequence.computed_prompt_tokens += min(size, sequence.prompt_len - start)
            self._inlays += [
                EncoderInput(sequence.row, t) for t in sequence.pass_tiles(start, start + size)
            ]
        self.cache.publish(sequence)
        token_ids = sequence.token_ids[start : start + size].tolist()
        blocks = sequence.blocks[told:]
        return Span(sequence.row, start, size, token_ids, told, blocks, samples, False, continues)
