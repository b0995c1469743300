"""The router as a state machine: a queue, and the attempts that nodes are working on."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from itertools import count

from baton.core.errors import RequestError
from baton.core.messages import (
    Abort,
    Accepted,
    Ended,
    HandedOff,
    Introduce,
    Message,
    Output,
    Outputs,
    PromptRead,
    Refused,
    Reused,
    Submit,
)
from baton.core.node import NodeInfo, NodeStatus
from baton.core.request import FinishReason, Request, Token
from baton.core.settings import Disaggregate, RouterSettings
from router.job import AttemptRecord, Job, JobState
from router.placement import NodeView, Placement, place
from router.queue import JobQueue

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Attempt:
    number: int
    job: Job
    jobs: dict[int, Job]  # it and its followers, by choice, until they are withdrawn
    nodes: Placement
    record: AttemptRecord
    rows: int
    unanswered_blocks: int  # its share of the decode node's, until that answers
    backlog_tokens: int  # its share of the computing node's, until the first token


class Dispatcher:
    """Tell it what happened, then call `flush` for what to send."""

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self.nodes: dict[str, NodeView] = {}  # by incarnation
        self._queue = JobQueue(settings.max_waiting_time)
        self._usable_blocks: dict[NodeView, int] = {}  # of each decode node, at the last flush
        self._bare_token = cache(Token)  # shared, so that the garbage collector has few to visit
        self._numbers = count(1)
        self._attempts: dict[int, _Attempt] = {}
        self._current: dict[Job, _Attempt] = {}
        self._outbox: defaultdict[str, list[Message]] = defaultdict(list)

    @property
    def queued(self) -> int:
        return len(self._queue)

    def enqueue(self, job: Job, first: bool = False) -> None:
        job.record.state = JobState.QUEUED
        self._queue.add(job, first)

    def withdraw(self, job: Job) -> None:
        """The one exit for a job, wherever it is. Followers leave the queue only with it."""
        self._queue.discard(job)
        if attempt := self._current.pop(job, None):
            del attempt.jobs[job.choice]
            if not job.finish_reason:
                abort = Abort(attempt.number, job.choice if attempt.jobs else None)
                self._outbox[attempt.nodes.decode.info.incarnation].append(abort)

    def tick(self, elapsed_s: float) -> None:
        for job in self._queue.tick(elapsed_s):
            error = RequestError(
                "no node could take the request; --max-waiting-time is "
                f"{self._settings.max_waiting_time:g} s",
                status=HTTPStatus.SERVICE_UNAVAILABLE,
            )
            self._refuse([job, *job.followers], error)

    def node_up(self, info: NodeInfo, status: NodeStatus) -> None:
        node = NodeView(info, status)
        for other in self.nodes.values():
            if node.decodes != other.decodes:
                decode, prefill = (node, other) if node.decodes else (other, node)
                self._outbox[decode.info.incarnation].append(Introduce(prefill.info))
                if difference := decode.info.fingerprint.difference(prefill.info.fingerprint):
                    log.warning("%s cannot use %s: %s", decode.info.id, prefill.info.id, difference)
        self.nodes[info.incarnation] = node

    def node_down(self, incarnation: str) -> None:
        node = self.nodes.pop(incarnation)
        for attempt in reversed(list(self._attempts.values())):
            if node in attempt.nodes and (attempt.backlog_tokens or node is attempt.nodes.decode):
                self._outbox[attempt.nodes.decode.info.incarnation].append(Abort(attempt.number))
                self._fail(attempt, f"lost {node.info.id}")
        self._outbox.pop(incarnation, None)

    def receive(self, incarnation: str, message: Message) -> None:
        match message:
            case NodeStatus():
                self.nodes[incarnation].status = message
            case Outputs(attempts, positions, token_ids, choices):
                rows = zip(attempts, positions, token_ids, choices, strict=False)
                for number, position, token_id, choice in rows:
                    if attempt := self._attempts.get(number):
                        self._take(attempt, choice, position, self._bare_token(token_id), None)
            case (
                Output() | Accepted() | Refused() | HandedOff() | PromptRead() | Reused() | Ended()
            ):
                if attempt := self._attempts.get(message.attempt):
                    self._advance(attempt, message)

    def flush(self) -> dict[str, list[Message]]:
        """Places queued jobs in order, and returns the messages for each incarnation."""
        self._note_usable_blocks()
        while head := self._queue.head():
            job, request = head
            if self._try_to_start(job, request):
                self._queue.discard(job)
            elif job.followers and not self._could_hold(request):
                self._queue.discard(job)
                self._requeue_apart([job, *job.followers])
            elif self._waits_on_quarantine(request):
                self._queue.set_aside(job)
            else:
                break
        outbox, self._outbox = self._outbox, defaultdict(list)
        return outbox

    def _note_usable_blocks(self) -> None:
        before = self._usable_blocks
        self._usable_blocks = {
            node: node.status.blocks.total - node.status.blocks.quarantined
            for node in self.nodes.values()
            if node.decodes
        }
        if any(blocks > before.get(node, 0) for node, blocks in self._usable_blocks.items()):
            self._queue.bring_back()

    def _could_hold(self, request: Request) -> bool:
        return not self._usable_blocks or any(
            node.blocks_for(request) <= blocks
            and len(request.choices) <= node.info.limits.max_num_seqs
            for node, blocks in self._usable_blocks.items()
        )

    def _waits_on_quarantine(self, request: Request) -> bool:
        """Keeping others behind such a request would free none of the blocks that it needs."""
        return bool(self._usable_blocks) and all(
            node.blocks_for(request) > blocks for node, blocks in self._usable_blocks.items()
        )

    def _try_to_start(self, job: Job, request: Request) -> bool:
        decoders = [node for node in self.nodes.values() if node.decodes]
        prefillers = [
            node
            for incarnation, node in self.nodes.items()
            if not node.decodes and node.is_ready and incarnation not in job.failed_prefills
        ]
        if request.params.pooling:  # nothing is generated, so there is nothing to hand off
            decoders, prefillers = prefillers or decoders, []
        elif self._settings.disaggregate is Disaggregate.NEVER:
            prefillers = []
        nodes = place(request, decoders, prefillers)
        if nodes is None:
            return False

        decode, prefill = nodes
        record = AttemptRecord(decode.info.id, prefill.info.id if prefill else None)
        blocks, tokens = decode.blocks_for(request), len(request.token_ids)
        jobs = {each.choice: each for each in (job, *job.followers)}
        attempt = _Attempt(next(self._numbers), job, jobs, nodes, record, len(jobs), blocks, tokens)
        self._attempts[attempt.number] = attempt
        self._current |= dict.fromkeys(jobs.values(), attempt)
        job.record.state = JobState.RUNNING
        job.record.attempts.append(record)
        decode.unanswered += attempt.rows
        decode.unanswered_blocks += blocks
        nodes.computes_prompt.backlog_tokens += tokens
        for node in filter(None, nodes):
            node.placements += 1
        submit = Submit(attempt.number, request, prefill.info.incarnation if prefill else None)
        self._outbox[decode.info.incarnation].append(submit)
        return True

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
                self._answered(attempt)
            case HandedOff(_, transfer):
                attempt.record.transfer = transfer
            case Refused():  # the node's last report was out of date; this was no attempt
                job.record.attempts.remove(attempt.record)
                self._close(attempt)
            case Ended(_, computed_prompt_tokens, preemptions, error, is_hopeless):
                attempt.record.decode_computed_prompt_tokens = computed_prompt_tokens
                attempt.record.preemptions = preemptions
                if error and is_hopeless:
                    self._refuse(list(attempt.jobs.values()), RequestError(error))
                if error:
                    self._fail(attempt, error)
                else:
                    self._close(attempt)

    def _take(
        self,
        attempt: _Attempt,
        choice: int,
        position: int,
        token: Token,
        finish_reason: FinishReason | None,
    ) -> None:
        if attempt.backlog_tokens:
            self._prompt_done(attempt)
        if (job := attempt.jobs.get(choice)) and position == len(job.tokens):
            job.tokens.append(token)
            job.finish_reason = finish_reason
            job.notify()

    def _refuse(self, jobs: list[Job], error: RequestError) -> None:
        for job in jobs:
            self.withdraw(job)
            job.error = error
            job.notify()

    def _answered(self, attempt: _Attempt) -> None:
        if attempt.unanswered_blocks:
            attempt.nodes.decode.unanswered -= attempt.rows
            attempt.nodes.decode.unanswered_blocks -= attempt.unanswered_blocks
            attempt.unanswered_blocks = 0

    def _prompt_done(self, attempt: _Attempt) -> None:
        attempt.nodes.computes_prompt.backlog_tokens -= attempt.backlog_tokens
        attempt.backlog_tokens = 0

    def _fail(self, attempt: _Attempt, error: str) -> None:
        log.warning("an attempt at %s failed: %s", attempt.job.record.id, error)
        attempt.record.error = error
        decode, prefill = attempt.nodes
        if prefill and decode.info.incarnation in self.nodes:
            attempt.job.failed_prefills.add(prefill.info.incarnation)
        self._close(attempt)

    def _close(self, attempt: _Attempt) -> None:
        """The one exit for an attempt. The jobs that it leaves unfinished are next in the queue."""
        del self._attempts[attempt.number]
        self._answered(attempt)
        self._prompt_done(attempt)
        for job in attempt.jobs.values():
            del self._current[job]
        left = [job for job in attempt.jobs.values() if not job.finish_reason]
        if len(left) == attempt.rows and not any(job.tokens for job in left):
            self.enqueue(attempt.job, first=True)
        else:
            self._requeue_apart(left)

    def _requeue_apart(self, jobs: list[Job]) -> None:
        for job in reversed(jobs):
            job.followers = []
            self.enqueue(job, first=True)
