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
    Refused,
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
    nodes: Placement
    record: AttemptRecord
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

    def withdraw(self, job: Job, state: JobState) -> None:
        """The one exit for a job, wherever it is."""
        job.record.state = state
        self._queue.discard(job)
        if (attempt := self._current.pop(job, None)) and not job.finish_reason:
            self._outbox[attempt.nodes.decode.info.incarnation].append(Abort(attempt.number))

    def tick(self, elapsed_s: float) -> None:
        for job in self._queue.tick(elapsed_s):
            self.withdraw(job, JobState.FAILED)
            job.error = RequestError(
                "no node could take the request; --max-waiting-time is "
                f"{self._settings.max_waiting_time:g} s",
                status=HTTPStatus.SERVICE_UNAVAILABLE,
            )
            job.notify()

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
            case Outputs(numbers, positions, token_ids):
                for number, position, token_id in zip(numbers, positions, token_ids, strict=False):
                    if attempt := self._attempts.get(number):
                        self._take(attempt, position, self._bare_token(token_id), None)
            case Output() | Accepted() | Refused() | HandedOff() | Ended():
                if attempt := self._attempts.get(message.attempt):
                    self._advance(attempt, message)

    def flush(self) -> dict[str, list[Message]]:
        """Places queued jobs in order, and returns the messages for each incarnation."""
        self._note_usable_blocks()
        while head := self._queue.head():
            job, request = head
            if self._try_to_start(job, request):
                self._queue.discard(job)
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

    def _waits_on_quarantine(self, request: Request) -> bool:
        """Keeping others behind such a request would free none of the blocks that it needs."""
        return bool(self._usable_blocks) and all(
            node.blocks_for(request) > blocks for node, blocks in self._usable_blocks.items()
        )

    def _try_to_start(self, job: Job, request: Request) -> bool:
        disaggregate = self._settings.disaggregate is Disaggregate.ALWAYS
        prefillers = [
            node
            for incarnation, node in self.nodes.items()
            if disaggregate and not node.decodes and incarnation not in job.failed_prefills
        ]
        nodes = place(request, [node for node in self.nodes.values() if node.decodes], prefillers)
        if nodes is None:
            return False

        decode, prefill = nodes
        record = AttemptRecord(decode.info.id, prefill.info.id if prefill else None)
        blocks, tokens = decode.blocks_for(request), len(request.token_ids)
        attempt = _Attempt(next(self._numbers), job, nodes, record, blocks, tokens)
        self._attempts[attempt.number] = self._current[job] = attempt
        job.record.state = JobState.RUNNING
        job.record.attempts.append(record)
        decode.unanswered += 1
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
            case Output(_, position, token, finish_reason):
                self._take(attempt, position, token, finish_reason)
            case Accepted():
                self._answered(attempt)
            case HandedOff(_, transfer):
                attempt.record.transfer = transfer
            case Refused():  # the node's last report was out of date; this was no attempt
                job.record.attempts.pop()
                self._close(attempt)
            case Ended(_, computed_prompt_tokens, preemptions, error):
                attempt.record.decode_computed_prompt_tokens = computed_prompt_tokens
                attempt.record.preemptions = preemptions
                if error:
                    self._fail(attempt, error)
                else:
                    self._close(attempt)

    def _take(
        self, attempt: _Attempt, position: int, token: Token, finish_reason: FinishReason | None
    ) -> None:
        job = attempt.job
        if attempt.backlog_tokens:
            self._prompt_done(attempt)
        if self._current.get(job) is attempt and position == len(job.tokens):
            job.tokens.append(token)
            job.finish_reason = finish_reason
            job.notify()

    def _answered(self, attempt: _Attempt) -> None:
        if attempt.unanswered_blocks:
            attempt.nodes.decode.unanswered -= 1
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
        """The one exit for an attempt. A job that it leaves unfinished is next in the queue."""
        job = attempt.job
        del self._attempts[attempt.number]
        self._answered(attempt)
        self._prompt_done(attempt)
        if self._current.pop(job, None) and not job.finish_reason:
            self.enqueue(job, first=True)
