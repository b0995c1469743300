"""The attempts that nodes are working on: what comes of them, and what becomes of their sequences."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from itertools import count

from baton.core.errors import RequestError
from baton.core.messages import (
    Abort,
    Accepted,
    AttemptPromptOutput,
    Ended,
    FailureCause,
    HandedOff,
    Message,
    PrefixCacheHit,
    Refused,
    Submit,
    TokenBatch,
    TokenOutput,
)
from baton.core.request import FinishReason, Token
from baton.telemetry import logs
from router.dispatch.sequence import (
    DEATHS_BEFORE_ISOLATION,
    AttemptRecord,
    RequestState,
    RouterSequence,
)
from router.dispatch.token_stats import TokenStats
from router.placement.decisions import Placement, PlacementRequest
from router.placement.node_pool import NodePool, PendingLoad
from router.placement.nodes import NodeView

log = logging.getLogger(__name__)

MOST_FAILURES = 3
# A node can die of a lone request before its word that it has started on it gets out.
MOST_DEATHS = 6


@dataclass(eq=False)
class _Attempt:
    number: int
    sequence: RouterSequence
    sequences: dict[
        int, RouterSequence
    ]  # it and its followers, by choice, until they are withdrawn
    booking: PendingLoad
    record: AttemptRecord
    alone: bool


class AttemptTracker:
    def __init__(
        self,
        node_pool: NodePool,
        send: Callable[[NodeView, Message], None],
        requeue: Callable[[RouterSequence], None],
        clock: Callable[[], float],
    ) -> None:
        self._node_pool = node_pool
        self._send = send
        self._requeue = requeue
        self._clock = clock
        self.token_stats = TokenStats()
        self._bare_token = cache(Token)  # shared, so that the garbage collector has few to visit
        self._numbers = count(1)
        self._attempts: dict[int, _Attempt] = {}
        self._current: dict[RouterSequence, _Attempt] = {}

    def start(self, sequence: RouterSequence, ask: PlacementRequest, nodes: Placement) -> None:
        decode, prefill = nodes.decode.info, nodes.prefill and nodes.prefill.info
        sequences = {each.choice: each for each in (sequence, *sequence.siblings)}
        record = AttemptRecord(decode.id, prefill.id if prefill else None, self._clock())
        record.requeued_s, record.resumed_tokens = sequence.requeued_s, len(sequence.tokens)
        record.checkpoint = decode.checkpoint
        booking = self._node_pool.add_pending_load(nodes, ask)
        attempt = _Attempt(next(self._numbers), sequence, sequences, booking, record, ask.alone)
        self._attempts[attempt.number] = attempt
        desired_state = self._node_pool.desired_state
        for each in sequences.values():
            each.go_on_under(desired_state, decode.checkpoint.id(desired_state.weights))
            self._current[each], each.stranded_s = attempt, 0.0
        sequence.record.state = RequestState.RUNNING
        sequence.record.attempts.append(record)
        writer = prefill.incarnation if prefill else None
        submit = Submit(attempt.number, ask.request, writer, ask.alone, desired_state.weights.id)
        self._send(nodes.decode, submit)

    def withdraw(self, sequence: RouterSequence) -> None:
        if attempt := self._current.pop(sequence, None):
            del attempt.sequences[sequence.choice]
            if not sequence.finish_reason:
                abort = Abort(attempt.number, sequence.choice if attempt.sequences else None)
                self._send(attempt.booking.nodes.decode, abort)

    def lose(self, node: NodeView) -> None:
        for attempt in reversed(list(self._attempts.values())):
            booking = attempt.booking
            decode, prefill = booking.nodes.decode, booking.nodes.prefill
            if node is decode or (node is prefill and not booking.is_computed):
                self._send(decode, Abort(attempt.number))
                self._count_death(attempt)
                self._fail(attempt, f"lost {node.info.id}", avoid_prefill=node is prefill)

    def receive(self, message: Message) -> None:
        if not self.token_stats.previous_s:
            self.token_stats.now_s = self._clock()
        match message:
            case TokenBatch(attempts, positions, token_ids, choices):
                find, take, bare_token = self._attempts.get, self._take, self._bare_token
                rows = zip(attempts, positions, token_ids, choices, strict=False)
                for number, position, token_id, choice in rows:
                    if attempt := find(number):
                        take(attempt, choice, position, bare_token(token_id), None)
            case (
                TokenOutput()
                | Accepted()
                | Refused()
                | HandedOff()
                | AttemptPromptOutput()
                | PrefixCacheHit()
                | Ended()
            ):
                if attempt := self._attempts.get(message.attempt):
                    self._advance(attempt, message)

    def _advance(self, attempt: _Attempt, message: Message) -> None:
        sequence = attempt.sequence
        match message:
            case TokenOutput(_, position, token, finish_reason, choice):
                self._take(attempt, choice, position, token, finish_reason)
            case AttemptPromptOutput(_, reading):
                sequence.take(reading)
            case PrefixCacheHit(_, tokens) if (
                not sequence.tokens
            ):  # a replay is none of the client's concern
                sequence.cached_tokens = tokens
            case Accepted():
                self._node_pool.clear_pending_blocks(attempt.booking)
            case HandedOff(_, transfer):
                attempt.record.transfer = transfer
                self.token_stats.count_hand_off(attempt.record, transfer)
            case Refused():  # the node's last report was out of date; this was no attempt
                sequence.record.attempts.remove(attempt.record)
                self._close(attempt, was_refused=True)
            case Ended(_, computed_prompt_tokens, preemptions, error, cause):
                attempt.record.decode_computed_prompt_tokens = computed_prompt_tokens
                attempt.record.preemptions = preemptions
                is_handed_back = (
                    cause in (None, FailureCause.DRAIN)
                    and not self._node_pool.desired_state.is_open
                )
                if not error or is_handed_back:
                    sequence.deadline_s = None
                    self._close(attempt)
                    return
                if cause is FailureCause.REQUEST:
                    self._refuse(attempt, RequestError(error))
                elif cause is FailureCause.MODEL:
                    self._refuse(attempt, RequestError(error, status=HTTPStatus(500)))
                elif cause is FailureCause.LOST_PREFILL:
                    self._count_death(attempt, presumed=attempt.booking.nodes.prefill)
                elif cause is None and not attempt.booking.nodes.prefill:
                    sequence.failures += 1
                    if sequence.failures >= MOST_FAILURES:
                        self._refuse(attempt, RequestError(error, status=HTTPStatus(500)))
                self._fail(attempt, error, avoid_prefill=cause is not FailureCause.DRAIN)

    def _take(
        self,
        attempt: _Attempt,
        choice: int,
        position: int,
        token: Token,
        finish_reason: FinishReason | None,
    ) -> None:
        if not attempt.booking.is_computed:
            self._node_pool.clear_pending_prompt(attempt.booking)
            attempt.record.first_token_s = self._clock()
        if (sequence := attempt.sequences.get(choice)) and position == len(sequence.tokens):
            sequence.tokens.append(token)
            sequence.finish_reason = finish_reason
            self.token_stats.previous_s.append(sequence.last_token_s)
            sequence.last_token_s = self.token_stats.now_s
            sequence.on_update()

    def _count_death(self, attempt: _Attempt, presumed: NodeView | None = None) -> None:
        """A node that only a peer has lost is `presumed` dead. If it lives on, that is undone."""
        for sequence in attempt.sequences.values():
            if sequence.presumed_dead not in self._node_pool:
                sequence.node_crashes += 1
            sequence.presumed_dead = presumed
        deaths = max((sequence.node_crashes for sequence in attempt.sequences.values()), default=0)
        # A node accepts a lone request only as it starts on it.
        fatal = DEATHS_BEFORE_ISOLATION + 1 if attempt.booking.is_answered else MOST_DEATHS
        if attempt.alone and deaths >= fatal:
            reason = f"{deaths} nodes died under this request, the last while it was kept for it"
            self._refuse(attempt, RequestError(reason, status=HTTPStatus.INTERNAL_SERVER_ERROR))

    def _refuse(self, attempt: _Attempt, error: RequestError) -> None:
        for sequence in [
            sequence for sequence in attempt.sequences.values() if not sequence.finish_reason
        ]:
            self.withdraw(sequence)
            sequence.fail(error)

    def _fail(self, attempt: _Attempt, error: str, avoid_prefill: bool) -> None:
        record = attempt.sequence.record
        ids = logs.fields(request_id=record.id, trace_id=record.trace_id)
        log.warning("an attempt failed: %s", error, extra=ids)
        self.token_stats.replays += any(
            not sequence.finish_reason for sequence in attempt.sequences.values()
        )
        attempt.record.error = error
        attempt.sequence.deadline_s = None
        if avoid_prefill and (prefill := attempt.booking.nodes.prefill):
            for sequence in attempt.sequences.values():
                sequence.failed_prefills.add(prefill)
        self._close(attempt)

    def _close(self, attempt: _Attempt, was_refused: bool = False) -> None:
        """The one exit for an attempt. The sequences that it leaves unfinished are next in the queue."""
        del self._attempts[attempt.number]
        attempt.record.ended_s = self._clock()
        self._node_pool.clear_pending_blocks(attempt.booking)
        self._node_pool.clear_pending_prompt(attempt.booking)
        for sequence in attempt.sequences.values():
            del self._current[sequence]
            if not was_refused:
                sequence.requeued_s = attempt.record.ended_s
        left = [sequence for sequence in attempt.sequences.values() if not sequence.finish_reason]
        if len(left) == attempt.booking.rows and not any(sequence.tokens for sequence in left):
            left = [attempt.sequence]
        else:
            attempt.sequence.split()
        for sequence in reversed(left):
            self._requeue(sequence)
