"""Owns a request from its submission to its last token."""

from collections.abc import Iterator
from dataclasses import dataclass

from baton.core.kv_transfer import PoolHandles
from baton.core.messages import (
    Abort,
    Accepted,
    AddPeer,
    AttemptPromptOutput,
    Commit,
    Ended,
    FailureCause,
    GrantAbandoned,
    GrantDrained,
    GrantId,
    GrantPromptOutput,
    HandedOff,
    PrefixCacheHit,
    Refused,
    Submit,
    TransportSelected,
)
from baton.core.node import NodeInfo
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
from baton.node.events import (
    Action,
    Event,
    EvictRequests,
    ForbidWrites,
    PeerExited,
    PeerLost,
    PoolMoved,
    QuarantineOverdue,
    Received,
    Sampled,
    Send,
    Tick,
    WeightsChanged,
)
from baton.node.role import Role
from decode_node import outputs
from decode_node.grants import Grants

# A last resort: a dead prefill node is noticed long before, and a slow one must not be cut off.
GRANT_TIMEOUT_S = 900.0


@dataclass(frozen=True)
class _HandOff:
    grant: GrantId
    prefill_incarnation: str
    reservation: Reservation
    deadline_s: float


@dataclass(eq=False)
class _Attempt:
    router: str
    number: int
    sequences: list[Sequence]  # the prompt's, and then those that it is forked into
    wanted: set[int]  # the choices that have not ended
    has_begun: bool = False
    hand_off: _HandOff | None = None  # set until the scheduler has the prompt's sequence


class DecodeRole(Role):
    def __init__(self, info: NodeInfo, scheduler: Scheduler, pool: PoolHandles) -> None:
        self._limits = info.limits
        self._scheduler = scheduler
        self._grants = Grants(info, scheduler.kv_cache, pool)
        self._now_s = 0.0
        self._attempts: dict[tuple[str, int], _Attempt] = {}
        self._by_sequence: dict[Sequence, _Attempt] = {}
        self._by_grant: dict[GrantId, _Attempt] = {}

    @property
    def waiting(self) -> int:
        return len(self._by_grant)

    def handle(self, event: Event) -> Iterator[Action]:
        match event:
            case Sampled(outcomes):
                yield from self._advance(outcomes)
            case EvictRequests(reason):
                for each in reversed(list(self._attempts.values())):
                    yield from self._end(each, reason, FailureCause.DRAIN)
            case Received(_, AddPeer(node)):
                yield from self._grants.introduce(node)
            case Received(router, Submit() as submit):
                if (router, submit.attempt) not in self._attempts:
                    yield from self._submit(router, submit)
            case Received(router, Abort(number, choice)):
                if attempt := self._attempts.get((router, number)):
                    yield from self._end(attempt) if choice is None else self._drop(attempt, choice)
            case Received(_, GrantPromptOutput(grant, output)):
                if attempt := self._by_grant.get(grant):
                    yield Send(attempt.router, AttemptPromptOutput(attempt.number, output))
            case Received(peer, Commit() as commit):
                if self._grants.settle(commit.id, peer):
                    yield from self._commit(self._by_grant[commit.id], commit)
            case Received(peer, GrantDrained(grant, reason, cause)):
                if self._grants.settle(grant, peer):
                    yield from self._end(self._by_grant[grant], reason, cause)
            case Received(_, GrantAbandoned(grant, reason)):
                if attempt := self._by_grant.get(grant):
                    yield from self._end(attempt, reason)
            case Received(peer, TransportSelected(transport)):
                self._grants.connected(peer, transport)
            case PeerLost(peer):
                self._grants.disconnected(peer)
                yield from self._end_all_with(peer, "the stream to the prefill node closed")
            case PeerExited(incarnation):
                self._grants.exited(incarnation)
                yield from self._end_all_with(incarnation, "the prefill node exited")
            case QuarantineOverdue(silence_s):
                yield from self._grants.kill_frozen_writers(silence_s)
            case WeightsChanged(info):
                self._grants.info = info
            case PoolMoved(pool):
                yield from self._grants.move(pool)
            case Tick(elapsed_s):
                self._now_s += elapsed_s
                yield from self._grants.remind(elapsed_s)
                yield from self._end_overdue()

    def _submit(self, router: str, submit: Submit) -> Iterator[Action]:
        request, prefill = submit.request, submit.prefill_incarnation
        if objection := self._limits.validate(request) or (
            prefill and self._grants.objection(prefill)
        ):
            yield Send(router, Ended(submit.attempt, error=objection))
            return
        sequence = Sequence(request)
        reservation = self._scheduler.reserve(sequence, remote_prefill=bool(prefill))
        if reservation is None:
            yield Send(router, Refused(submit.attempt))
            return

        attempt = _Attempt(router, submit.attempt, [sequence], set(request.choices))
        self._attempts[router, attempt.number] = self._by_sequence[sequence] = attempt
        if prefill:
            grant = self._grants.new_id()
            attempt.hand_off = _HandOff(grant, prefill, reservation, self._now_s + GRANT_TIMEOUT_S)
            self._by_grant[grant] = attempt
            yield from self._grants.issue(grant, prefill, request, reservation)
        else:
            self._scheduler.add(sequence, reservation)
        yield Send(router, Accepted(attempt.number))

    def _commit(self, attempt: _Attempt, commit: Commit) -> Iterator[Action]:
        assert attempt.hand_off
        [sequence], tokens = attempt.sequences, commit.first_tokens
        is_known = [token.id < self._limits.vocab_size for token in tokens]
        if is_known != [True] * len(sequence.request.choices):
            yield from self._end(attempt, "the commit lacks a token of the vocabulary for a choice")
            return
        self._scheduler.add(sequence, attempt.hand_off.reservation, sequence.num_known_tokens)
        attempt.hand_off = None
        del self._by_grant[commit.id]
        yield ForbidWrites(commit.id.number)
        yield Send(attempt.router, HandedOff(attempt.number, commit.transfer))
        yield from self._tell_reuse(attempt, commit.cached_tokens)
        yield from self._advance(self._begin(attempt, tokens))

    def _tell_reuse(self, attempt: _Attempt, cached_tokens: int) -> Iterator[Action]:
        attempt.has_begun = True
        if cached_tokens:
            yield Send(attempt.router, PrefixCacheHit(attempt.number, cached_tokens))

    def _begin(self, attempt: _Attempt, tokens: tuple[Token, ...]) -> list[SequenceOutcome]:
        """Gives each choice its first token, which may already be its last."""
        choices = attempt.sequences
        if attempt.sequences[0].num_forks:
            choices = self._scheduler.fork(attempt.sequences[0])
            attempt.sequences = attempt.sequences + choices
            self._by_sequence |= dict.fromkeys(choices, attempt)
            self._release_unwanted(attempt)
        return [SampledToken.append(*pair) for pair in zip(choices, tokens, strict=True)]

    def _advance(self, outcomes: list[SequenceOutcome]) -> Iterator[Action]:
        samples: list[tuple[_Attempt, SampledToken]] = []
        failures: list[SequenceFailed] = []
        for outcome in outcomes:
            if attempt := self._by_sequence.get(outcome.sequence):
                if not attempt.has_begun and isinstance(outcome, SampledToken | FirstTokens):
                    yield from self._tell_reuse(attempt, outcome.sequence.cached_tokens)
                match outcome:
                    case SampledToken():
                        samples.append((attempt, outcome))
                    case FirstTokens(_, tokens):
                        yield from self._advance(self._begin(attempt, tokens))
                    case PromptOutputReady(_, output):
                        yield Send(attempt.router, AttemptPromptOutput(attempt.number, output))
                    case SequenceFailed():
                        failures.append(outcome)
        yield from outputs.pack((a.router, a.number, sample) for a, sample in samples)
        for attempt, sample in samples:
            if sample.finish_reason:
                yield from self._drop(attempt, *sample.sequence.request.choices)
        for failed in failures:
            if attempt := self._by_sequence.get(failed.sequence):
                yield from self._end(attempt, failed.reason, failed.cause)

    def _drop(self, attempt: _Attempt, choice: int) -> Iterator[Action]:
        if choice in attempt.wanted:
            attempt.wanted.remove(choice)
            self._release_unwanted(attempt)
            if not attempt.wanted:
                yield from self._end(attempt)

    def _release_unwanted(self, attempt: _Attempt) -> None:
        for sequence in attempt.sequences[1:]:
            if attempt.wanted.isdisjoint(sequence.request.choices):
                self._scheduler.release(sequence)

    def _end_all_with(self, peer: str, error: str) -> Iterator[Action]:
        for attempt in list(self._attempts.values()):
            if attempt.router == peer:
                yield from self._end(attempt)
            elif attempt.hand_off and attempt.hand_off.prefill_incarnation == peer:
                yield from self._end(attempt, error, FailureCause.LOST_PREFILL)

    def _end_overdue(self) -> Iterator[Action]:
        for attempt in list(self._by_grant.values()):
            if attempt.hand_off and attempt.hand_off.deadline_s <= self._now_s:
                yield from self._end(attempt, f"no commit within {GRANT_TIMEOUT_S:.0f} s")

    def _end(
        self, attempt: _Attempt, error: str | None = None, cause: FailureCause | None = None
    ) -> Iterator[Action]:
        """The one exit, whatever the cause."""
        del self._attempts[attempt.router, attempt.number]
        if hand_off := attempt.hand_off:
            del self._by_grant[hand_off.grant]
            yield from self._grants.revoke(hand_off.grant, hand_off.prefill_incarnation)
            self._scheduler.cancel(hand_off.reservation)
        for sequence in attempt.sequences:
            del self._by_sequence[sequence]
            if not hand_off:
                self._scheduler.release(sequence)
        computed = sum(sequence.computed_prompt_tokens for sequence in attempt.sequences)
        preemptions = sum(sequence.preemptions for sequence in attempt.sequences)
        yield Send(attempt.router, Ended(attempt.number, computed, preemptions, error, cause))
