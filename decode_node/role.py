"""Owns a request from its submission to its last token."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from baton.core.messages import (
    Abort,
    Accepted,
    Commit,
    Connected,
    Drained,
    Ended,
    GaveUp,
    GrantId,
    HandedOff,
    Introduce,
    Output,
    Outputs,
    Refused,
    Submit,
)
from baton.core.node import NodeInfo, blocks_to_reserve
from baton.core.shipping import PoolHandle
from baton.engine.scheduler import Reservation, Sample, Scheduler
from baton.engine.sequence import Sequence
from baton.node.events import Action, Event, Exited, Forbid, PeerLost, Received, Sampled, Send, Tick
from baton.node.role import Role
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
    sequence: Sequence
    hand_off: _HandOff | None = None  # set until the scheduler has the sequence


class DecodeRole(Role):
    def __init__(self, info: NodeInfo, scheduler: Scheduler, pool: PoolHandle) -> None:
        self._layout = info.fingerprint.layout
        self._limits = info.limits
        self._scheduler = scheduler
        self._grants = Grants(info, scheduler.pool, pool)
        self._now_s = 0.0
        self._attempts: dict[tuple[str, int], _Attempt] = {}
        self._by_sequence: dict[Sequence, _Attempt] = {}
        self._by_grant: dict[GrantId, _Attempt] = {}

    @property
    def waiting(self) -> int:
        return len(self._by_grant)

    def handle(self, event: Event) -> Iterator[Action]:
        match event:
            case Sampled(samples):
                yield from self._emit_step(samples)
            case Received(_, Introduce(node)):
                yield from self._grants.introduce(node)
            case Received(router, Submit() as submit):
                if (router, submit.attempt) not in self._attempts:
                    yield from self._submit(router, submit)
            case Received(router, Abort(number)):
                if attempt := self._attempts.get((router, number)):
                    yield from self._end(attempt)
            case Received(peer, Commit() as commit):
                if self._grants.settle(commit.id, peer):
                    yield from self._commit(self._by_grant[commit.id], commit)
            case Received(peer, Drained(grant, reason)):
                if self._grants.settle(grant, peer):
                    yield from self._end(self._by_grant[grant], reason)
            case Received(_, GaveUp(grant, reason)):
                if attempt := self._by_grant.get(grant):
                    yield from self._end(attempt, reason)
            case Received(peer, Connected(transport)):
                self._grants.connected(peer, transport)
            case PeerLost(peer):
                self._grants.disconnected(peer)
                yield from self._end_all_with(peer, "the stream to the prefill node closed")
            case Exited(incarnation):
                self._grants.exited(incarnation)
                yield from self._end_all_with(incarnation, "the prefill node exited")
            case Tick(elapsed_s):
                self._now_s += elapsed_s
                yield from self._grants.remind()
                yield from self._end_overdue()

    def _submit(self, router: str, submit: Submit) -> Iterator[Action]:
        request, prefill = submit.request, submit.prefill_incarnation
        if objection := self._limits.objection(request) or (
            prefill and self._grants.objection(prefill)
        ):
            yield Send(router, Ended(submit.attempt, error=objection))
            return
        reservation = self._scheduler.reserve(blocks_to_reserve(request, self._layout))
        if reservation is None:
            yield Send(router, Refused(submit.attempt))
            return

        attempt = _Attempt(router, submit.attempt, Sequence(request))
        self._attempts[router, attempt.number] = self._by_sequence[attempt.sequence] = attempt
        if prefill:
            grant = self._grants.new_id()
            attempt.hand_off = _HandOff(grant, prefill, reservation, self._now_s + GRANT_TIMEOUT_S)
            self._by_grant[grant] = attempt
            blocks = reservation.blocks[: self._layout.blocks_for(len(request.token_ids))]
            yield from self._grants.issue(grant, prefill, request, blocks)
        else:
            self._scheduler.add(attempt.sequence, reservation)
        yield Send(router, Accepted(attempt.number))

    def _commit(self, attempt: _Attempt, commit: Commit) -> Iterator[Action]:
        assert attempt.hand_off
        if commit.first_token.id >= self._limits.vocab_size:
            yield from self._end(attempt, "the first token is outside the vocabulary")
            return
        sequence = attempt.sequence
        self._scheduler.add(sequence, attempt.hand_off.reservation, computed=sequence.known)
        attempt.hand_off = None
        del self._by_grant[commit.id]
        yield Forbid(commit.id.number)
        yield Send(attempt.router, HandedOff(attempt.number, commit.transfer))
        # The first token may already be the last.
        position = sequence.known - sequence.prompt_len
        reason = sequence.append(commit.first_token.id)
        yield from self._emit(attempt, Sample(sequence, commit.first_token, position, reason))

    def _emit_step(self, samples: list[Sample]) -> Iterator[Action]:
        """Bare tokens share a message. It goes first, since an attempt's last token is not bare."""
        bare: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)
        others = []
        for sample in samples:
            sequence, token, position, finish_reason = sample
            if attempt := self._by_sequence.get(sequence):
                if finish_reason or token.logprobs:
                    others.append((attempt, sample))
                else:
                    bare[attempt.router].append((attempt.number, position, token.id))
        for router, rows in bare.items():
            yield Send(router, Outputs(*zip(*rows, strict=True)))
        for attempt, sample in others:
            yield from self._emit(attempt, sample)

    def _emit(self, attempt: _Attempt, sample: Sample) -> Iterator[Action]:
        output = Output(attempt.number, sample.position, sample.token, sample.finish_reason)
        yield Send(attempt.router, output)
        if sample.finish_reason:
            yield from self._end(attempt)

    def _end_all_with(self, peer: str, error: str) -> Iterator[Action]:
        for attempt in list(self._attempts.values()):
            if attempt.router == peer:
                yield from self._end(attempt)
            elif attempt.hand_off and attempt.hand_off.prefill_incarnation == peer:
                yield from self._end(attempt, error)

    def _end_overdue(self) -> Iterator[Action]:
        for attempt in list(self._by_grant.values()):
            if attempt.hand_off and attempt.hand_off.deadline_s <= self._now_s:
                yield from self._end(attempt, f"no commit within {GRANT_TIMEOUT_S:.0f} s")

    def _end(self, attempt: _Attempt, error: str | None = None) -> Iterator[Action]:
        """The one exit, whatever the cause."""
        sequence = attempt.sequence
        del self._attempts[attempt.router, attempt.number], self._by_sequence[sequence]
        if hand_off := attempt.hand_off:
            del self._by_grant[hand_off.grant]
            yield from self._grants.revoke(hand_off.grant, hand_off.prefill_incarnation)
            self._scheduler.cancel(hand_off.reservation)
        else:
            self._scheduler.release(sequence)
        ended = Ended(attempt.number, sequence.computed_prompt_tokens, sequence.preemptions, error)
        yield Send(attempt.router, ended)
