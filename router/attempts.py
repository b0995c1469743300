"""The attempts that nodes are working on: what comes of them, and what becomes of their jobs."""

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
    Blame,
    Ended,
    HandedOff,
    Message,
    Output,
    Outputs,
    PromptRead,
    Refused,
    Reused,
    Submit,
)
from baton.core.request import FinishReason, Token
from baton.telemetry import logs
from router.job import DEATHS_BEFORE_ISOLATION, AttemptRecord, Job, JobState
from router.placement.fleet import Booking, Fleet
from router.placement.nodes import NodeView
from router.placement.verdicts import Ask, Placement
from router.tally import Tally

log = logging.getLogger(__name__)

MOST_FAILURES = 3
# A node can die of a lone request before its word that it has started on it gets out.
MOST_DEATHS = 6


@dataclass(eq=False)
class _Attempt:
    number: int
    job: Job
    jobs: dict[int, Job]  # it and its followers, by choice, until they are withdrawn
    booking: Booking
    record: AttemptRecord
    alone: bool


class Attempts:
    def __init__(
        self,
        fleet: Fleet,
        send: Callable[[NodeView, Message], None],
        requeue: Callable[[Job], None],
        clock: Callable[[], float],
    ) -> None:
        self._fleet = fleet
        self._send = send
        self._requeue = requeue
        self._clock = clock
        self.tally = Tally()
        self._bare_token = cache(Token)  # shared, so that the garbage collector has few to visit
        self._numbers = count(1)
        self._attempts: dict[int, _Attempt] = {}
        self._current: dict[Job, _Attempt] = {}

    def start(self, job: Job, ask: Ask, nodes: Placement) -> None:
        decode, prefill = nodes.decode.info, nodes.prefill and nodes.prefill.info
        jobs = {each.choice: each for each in (job, *job.followers)}
        record = AttemptRecord(decode.id, prefill.id if prefill else None, self._clock())
        record.requeued_s, record.resumed_tokens = job.requeued_s, len(job.tokens)
        record.checkpoint = decode.checkpoint
        booking = self._fleet.book(nodes, ask)
        attempt = _Attempt(next(self._numbers), job, jobs, booking, record, ask.alone)
        self._attempts[attempt.number] = attempt
        regime = self._fleet.regime
        for each in jobs.values():
            each.go_on_under(regime, decode.checkpoint.id(regime.weights))
            self._current[each], each.stranded_s = attempt, 0.0
        job.record.state = JobState.RUNNING
        job.record.attempts.append(record)
        writer = prefill.incarnation if prefill else None
        submit = Submit(attempt.number, ask.request, writer, ask.alone, regime.weights.id)
        self._send(nodes.decode, submit)

    def withdraw(self, job: Job) -> None:
        if attempt := self._current.pop(job, None):
            del attempt.jobs[job.choice]
            if not job.finish_reason:
                abort = Abort(attempt.number, job.choice if attempt.jobs else None)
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
        if not self.tally.previous_s:
            self.tally.now_s = self._clock()
        match message:
            case Outputs(attempts, positions, token_ids, choices):
                find, take, bare_token = self._attempts.get, self._take, self._bare_token
                rows = zip(attempts, positions, token_ids, choices, strict=False)
                for number, position, token_id, choice in rows:
                    if attempt := find(number):
                        take(attempt, choice, position, bare_token(token_id), None)
            case (
                Output() | Accepted() | Refused() | HandedOff() | PromptRead() | Reused() | Ended()
            ):
                if attempt := self._attempts.get(message.attempt):
                    self._advance(attempt, message)

    def _advance(self, attempt: _Attempt, message: Message) -> None:
        job = attempt.job
        match message:
            case Output(_, position, token, finish_reason, choice):
                self._take(attempt, choice, position, token, finish_reason)
            case PromptRead(_, reading):
                job.take(reading)
            case Reused(_, tokens) if not job.tokens:  # a replay is none of the client's concern
                job.cached_tokens = tokens
            case Accepted():
                self._fleet.answered(attempt.booking)
            case HandedOff(_, transfer):
                attempt.record.transfer = transfer
                self.tally.count_hand_off(attempt.record, transfer)
            case Refused():  # the node's last report was out of date; this was no attempt
                job.record.attempts.remove(attempt.record)
                self._close(attempt, was_refused=True)
            case Ended(_, computed_prompt_tokens, preemptions, error, blame):
                attempt.record.decode_computed_prompt_tokens = computed_prompt_tokens
                attempt.record.preemptions = preemptions
                is_handed_back = blame in (None, Blame.DRAIN) and not self._fleet.regime.is_open
                if not error or is_handed_back:
                    job.deadline_s = None
                    self._close(attempt)
                    return
                if blame is Blame.REQUEST:
                    self._refuse(attempt, RequestError(error))
                elif blame is Blame.MODEL:
                    self._refuse(attempt, RequestError(error, status=HTTPStatus(500)))
                elif blame is Blame.LOST_PREFILL:
                    self._count_death(attempt, presumed=attempt.booking.nodes.prefill)
                elif blame is None and not attempt.booking.nodes.prefill:
                    job.failures += 1
                    if job.failures >= MOST_FAILURES:
                        self._refuse(attempt, RequestError(error, status=HTTPStatus(500)))
                self._fail(attempt, error, avoid_prefill=blame is not Blame.DRAIN)

    def _take(
        self,
        attempt: _Attempt,
        choice: int,
        position: int,
        token: Token,
        finish_reason: FinishReason | None,
    ) -> None:
        if not attempt.booking.is_computed:
            self._fleet.computed(attempt.booking)
            attempt.record.first_token_s = self._clock()
        if (job := attempt.jobs.get(choice)) and position == len(job.tokens):
            job.tokens.append(token)
            job.finish_reason = finish_reason
            self.tally.previous_s.append(job.last_token_s)
            job.last_token_s = self.tally.now_s
            job.notify()

    def _count_death(self, attempt: _Attempt, presumed: NodeView | None = None) -> None:
        """A node that only a peer has lost is `presumed` dead. If it lives on, that is undone."""
        for job in attempt.jobs.values():
            if job.presumed_dead not in self._fleet:
                job.deaths += 1
            job.presumed_dead = presumed
        deaths = max((job.deaths for job in attempt.jobs.values()), default=0)
        # A node accepts a lone request only as it starts on it.
        fatal = DEATHS_BEFORE_ISOLATION + 1 if attempt.booking.is_answered else MOST_DEATHS
        if attempt.alone and deaths >= fatal:
            reason = f"{deaths} nodes died under this request, the last while it was kept for it"
            self._refuse(attempt, RequestError(reason, status=HTTPStatus.INTERNAL_SERVER_ERROR))

    def _refuse(self, attempt: _Attempt, error: RequestError) -> None:
        for job in [job for job in attempt.jobs.values() if not job.finish_reason]:
            self.withdraw(job)
            job.fail(error)

    def _fail(self, attempt: _Attempt, error: str, avoid_prefill: bool) -> None:
        record = attempt.job.record
        ids = logs.fields(request_id=record.id, trace_id=record.trace_id)
        log.warning("an attempt failed: %s", error, extra=ids)
        self.tally.replays += any(not job.finish_reason for job in attempt.jobs.values())
        attempt.record.error = error
        attempt.job.deadline_s = None
        if avoid_prefill and (prefill := attempt.booking.nodes.prefill):
            for job in attempt.jobs.values():
                job.failed_prefills.add(prefill)
        self._close(attempt)

    def _close(self, attempt: _Attempt, was_refused: bool = False) -> None:
        """The one exit for an attempt. The jobs that it leaves unfinished are next in the queue."""
        del self._attempts[attempt.number]
        attempt.record.ended_s = self._clock()
        self._fleet.answered(attempt.booking)
        self._fleet.computed(attempt.booking)
        for job in attempt.jobs.values():
            del self._current[job]
            if not was_refused:
                job.requeued_s = attempt.record.ended_s
        left = [job for job in attempt.jobs.values() if not job.finish_reason]
        if len(left) == attempt.booking.rows and not any(job.tokens for job in left):
            left = [attempt.job]
        else:
            attempt.job.disband()
        for job in reversed(left):
            self._requeue(job)
