"""Runs a request on its decode node, from its submission to its last token."""

from dataclasses import dataclass

from baton.core.cache_sources import CacheHits
from baton.core.messages import (
    Abort,
    Accepted,
    AttemptPromptOutput,
    Commit,
    Ended,
    FailureCause,
    GrantAbandoned,
    GrantDrained,
    GrantId,
    GrantPromptOutput,
    HandedOff,
    KeptKV,
    PrefixCacheHit,
    Refused,
)
from baton.core.node import NodeInfo, NodeRole
from baton.core.request import Token
from baton.engine.outcomes import (
    FirstTokens,
    PromptOutputReady,
    SampledToken,
    SequenceFailed,
    SequenceOutcome,
)
from baton.engine.scheduler import Reservation, Scheduler
from baton.engine.sequence import Sequence
from baton.node.event_bus import Effects, EventBus
from baton.node.events import ForbidWrites, PeerExited, PeerLost, Send, Tick
from baton.node.internal_events import EngineOutcomes, EvictRequests, GrantAnswered, RequestAdmitted
from baton.node.peers.grants import GrantManager
from baton.node.role import Role
from decode_node.moves import MoveKeeper
from decode_node.outputs import pack_tokens

# A last resort: a dead prefill node is noticed long before, and a slow one must not be cut off.
GRANT_TIMEOUT_S = 900.0


@dataclass(frozen=True)
class _HandOff:
    """The grant that an attempt waits on, with the rows and blocks that are reserved for it."""

    grant_id: GrantId
    prefill_incarnation: str
    reservation: Reservation
    deadline_s: float


@dataclass(eq=False)
class _Attempt:
    """One submission of a request to this node."""

    router: str
    number: int
    sequences: list[Sequence]  # the prompt's sequence, and then those that it is forked into
    unfinished_choices: set[int]
    has_first_token: bool = False
    hand_off: _HandOff | None = None  # set until the commit, when the scheduler gets the sequence


class DecodeRole(Role):
    """Reserves blocks for a request, gets its prompt computed, and streams its tokens to a router.

    The prompt is computed by the prefill node that the request names, or else by this node.
    """

    def __init__(self, info: NodeInfo, scheduler: Scheduler, grants: GrantManager) -> None:
        self._limits = info.limits
        self._scheduler = scheduler
        self._grants = grants
        self._moves = MoveKeeper(scheduler.kv_cache.pinner, info.fingerprint.layout.block_size)
        self._now_s = 0.0
        self._attempts: dict[tuple[str, int], _Attempt] = {}  # by router and number
        self._by_sequence: dict[Sequence, _Attempt] = {}
        self._by_grant: dict[GrantId, _Attempt] = {}

    def register(self, bus: EventBus) -> None:
        self._moves.register(bus)
        bus.on_event(RequestAdmitted, self._on_request)
        bus.on_event(EngineOutcomes, lambda event: self._send_outcomes(event.outcomes))
        bus.on_message(Abort, self._on_abort)
        bus.on_message(GrantPromptOutput, self._on_prompt_output)
        bus.on_event(GrantAnswered, self._on_grant_answered)
        bus.on_message(GrantAbandoned, self._on_grant_abandoned)
        bus.on_event(EvictRequests, self._on_evict)
        bus.on_event(PeerLost, self._on_peer_lost)
        bus.on_event(PeerExited, self._on_peer_exited)
        bus.on_event(Tick, self._on_tick)

    @property
    def num_waiting(self) -> int:
        return len(self._by_grant)

    def _on_request(self, event: RequestAdmitted) -> Effects:
        router, number = event.router, event.submit.attempt
        request, prefill = event.submit.request, event.submit.prefill_incarnation
        if (router, number) in self._attempts:
            return
        error = self._limits.validate(request)
        if error or (prefill and (error := self._grants.validate_writer(prefill))):
            yield Send(router, Ended(number, error=error))
            return
        sources = () if prefill else event.submit.sources
        is_copy = event.submit.copy_holder is NodeRole.DECODE
        sequence = Sequence(request, prefix_sources=sources, is_copy=is_copy)
        reservation = self._scheduler.reserve(sequence, remote_prefill=bool(prefill))
        if reservation is None:
            yield Send(router, Refused(number))
            return

        attempt = _Attempt(router, number, [sequence], set(request.choices))
        self._attempts[router, number] = self._by_sequence[sequence] = attempt
        if prefill:
            grant_id, deadline_s = self._grants.new_id(), self._now_s + GRANT_TIMEOUT_S
            attempt.hand_off = _HandOff(grant_id, prefill, reservation, deadline_s)
            self._by_grant[grant_id] = attempt
            yield from self._grants.issue(grant_id, prefill, event.submit, reservation.allocation)
        else:
            self._scheduler.add(sequence, reservation)
        yield Send(router, Accepted(number))

    def _on_prompt_output(self, _: str, message: GrantPromptOutput) -> Effects:
        if attempt := self._by_grant.get(message.id):
            yield Send(attempt.router, AttemptPromptOutput(attempt.number, message.output))

    def _on_grant_answered(self, event: GrantAnswered) -> Effects:
        if attempt := self._by_grant.get(event.answer.id):
            match event.answer:
                case Commit() as commit:
                    yield from self._on_commit(attempt, commit)
                case GrantDrained(_, reason, cause):
                    yield from self._end(attempt, reason, cause)
                case _:
                    yield from self._end(attempt, "the prefill node answered as if to a read")

    def _on_commit(self, attempt: _Attempt, commit: Commit) -> Effects:
        """Starts to generate. The granted blocks are first read after this."""
        tokens = commit.first_tokens
        assert attempt.hand_off
        [sequence] = attempt.sequences
        in_vocabulary = all(token.id < self._limits.vocab_size for token in tokens)
        if not in_vocabulary or len(tokens) != len(sequence.request.choices):
            yield from self._end(attempt, "the commit lacks a token of the vocabulary for a choice")
            return
        self._scheduler.add(sequence, attempt.hand_off.reservation, sequence.num_known_tokens)
        attempt.hand_off = None
        del self._by_grant[commit.id]
        yield ForbidWrites(commit.id.number)
        yield Send(attempt.router, HandedOff(attempt.number, commit.transfer))
        yield from self._report_cache_hit(attempt, commit.hits)
        yield from self._send_outcomes(self._start_choices(attempt, tokens))

    def _on_grant_abandoned(self, _: str, abandoned: GrantAbandoned) -> Effects:
        if attempt := self._by_grant.get(abandoned.id):
            yield from self._end(attempt, abandoned.reason)

    def _report_cache_hit(self, attempt: _Attempt, hits: CacheHits) -> Effects:
        attempt.has_first_token = True
        if hits.total:
            yield Send(attempt.router, PrefixCacheHit(attempt.number, hits))

    def _start_choices(self, attempt: _Attempt, tokens: tuple[Token, ...]) -> list[SequenceOutcome]:
        """Forks the prompt if it has several choices, and gives each choice its first token."""
        choices = attempt.sequences
        if attempt.sequences[0].num_forks:
            choices = self._scheduler.fork(attempt.sequences[0])
            attempt.sequences = attempt.sequences + choices
            self._by_sequence |= dict.fromkeys(choices, attempt)
            self._release_finished_choices(attempt)
        return [SampledToken.append(*pair) for pair in zip(choices, tokens, strict=True)]

    def _send_outcomes(self, outcomes: list[SequenceOutcome]) -> Effects:
        """Sends tokens and prompt outputs to their routers, and ends what finished or failed."""
        samples: list[tuple[str, int, SampledToken]] = []
        finished: list[tuple[_Attempt, Sequence]] = []
        failures: list[SequenceFailed] = []
        for outcome in outcomes:
            if not (attempt := self._by_sequence.get(sequence := outcome.sequence)):
                continue
            if not attempt.has_first_token and isinstance(outcome, SampledToken | FirstTokens):
                yield from self._report_cache_hit(attempt, sequence.cache_hits)
            if isinstance(outcome, SampledToken):  # for each token, so not a `match`, which is slow
                samples.append((attempt.router, attempt.number, outcome))
                if outcome.finish_reason:
                    finished.append((attempt, sequence))
            elif isinstance(outcome, FirstTokens):
                yield from self._send_outcomes(self._start_choices(attempt, outcome.tokens))
            elif isinstance(outcome, PromptOutputReady):
                yield Send(attempt.router, AttemptPromptOutput(attempt.number, outcome.output))
            else:
                failures.append(outcome)
        yield from pack_tokens(samples)
        for attempt, sequence in finished:
            yield from self._finish_choice(attempt, *sequence.request.choices)
        for failure in failures:
            if attempt := self._by_sequence.get(failure.sequence):
                yield from self._end(attempt, failure.reason, failure.cause)

    def _finish_choice(self, attempt: _Attempt, choice: int) -> Effects:
        if choice in attempt.unfinished_choices:
            attempt.unfinished_choices.remove(choice)
            self._release_finished_choices(attempt)
            if not attempt.unfinished_choices:
                yield from self._end(attempt)

    def _release_finished_choices(self, attempt: _Attempt) -> None:
        for sequence in attempt.sequences[1:]:
            if attempt.unfinished_choices.isdisjoint(sequence.request.choices):
                self._scheduler.release(sequence)

    def _on_abort(self, router: str, abort: Abort) -> Effects:
        if attempt := self._attempts.get((router, abort.attempt)):
            if abort.choice is None:
                yield from self._end(attempt)
            else:
                yield from self._finish_choice(attempt, abort.choice)

    def _on_evict(self, event: EvictRequests) -> Effects:
        # Newest first, because a router puts each one back at the head of its queue.
        for attempt in reversed(list(self._attempts.values())):
            sequences = attempt.sequences if event.keeps_kv and not attempt.hand_off else ()
            kept = self._moves.keep(attempt.router, attempt.number, sequences)
            yield from self._end(attempt, event.reason, FailureCause.DRAIN, kept)

    def _on_peer_lost(self, event: PeerLost) -> Effects:
        return self._end_attempts_of(event.peer, "the stream to the prefill node closed")

    def _on_peer_exited(self, event: PeerExited) -> Effects:
        return self._end_attempts_of(event.incarnation, "the prefill node exited")

    def _end_attempts_of(self, peer: str, prefill_error: str) -> Effects:
        """Ends the attempts that came from this router, or that wait on this prefill node."""
        for attempt in list(self._attempts.values()):
            if attempt.router == peer:
                yield from self._end(attempt)
            elif attempt.hand_off and attempt.hand_off.prefill_incarnation == peer:
                yield from self._end(attempt, prefill_error, FailureCause.LOST_PREFILL)

    def _on_tick(self, tick: Tick) -> Effects:
        self._now_s += tick.elapsed_s
        for attempt in list(self._by_grant.values()):
            if attempt.hand_off and attempt.hand_off.deadline_s <= self._now_s:
                yield from self._end(attempt, f"no commit within {GRANT_TIMEOUT_S:.0f} s")

    def _end(
        self,
        attempt: _Attempt,
        error: str | None = None,
        cause: FailureCause | None = None,
        kept: tuple[KeptKV, ...] = (),
    ) -> Effects:
        """Frees all that an attempt holds, and tells its router. Every attempt ends here."""
        del self._attempts[attempt.router, attempt.number]
        if hand_off := attempt.hand_off:
            del self._by_grant[hand_off.grant_id]
            yield from self._grants.revoke(hand_off.grant_id, hand_off.prefill_incarnation)
            self._scheduler.cancel(hand_off.reservation)
        for sequence in attempt.sequences:
            del self._by_sequence[sequence]
            if not hand_off:
                self._scheduler.release(sequence)
        computed_tokens = sum(sequence.computed_prompt_tokens for sequence in attempt.sequences)
        preemptions = sum(sequence.preemptions for sequence in attempt.sequences)
        ended = Ended(attempt.number, computed_tokens, preemptions, error, cause, kept)
        yield Send(attempt.router, ended)
