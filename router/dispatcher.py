"""The router as a state machine: it moves jobs from the queue to nodes, and back if those fail."""

import logging
from collections import defaultdict
from collections.abc import Callable
from http import HTTPStatus

from baton.core.errors import RequestError
from baton.core.messages import CacheNews, Introduce, Message
from baton.core.node import NodeInfo, NodeState, NodeStatus
from baton.core.regime import NO_WEIGHTS, Regime
from baton.core.settings import RouterSettings
from router.attempts import Attempts
from router.job import Job, JobState
from router.placement.fleet import Fleet
from router.placement.nodes import NodeView
from router.placement.verdicts import Delay, Hold, Placement
from router.queue import JobQueue

log = logging.getLogger(__name__)

# After a change of regime, placement waits this long for the last node. Otherwise the first to be
# ready would get the whole queue.
STRAGGLER_S = 5.0


class Dispatcher:
    """Tell it what happened, then call `flush` for what to send."""

    def __init__(
        self, settings: RouterSettings, tokenizer: str = "", clock: Callable[[], float] = lambda: 0
    ) -> None:
        """It uses only the nodes that have this `tokenizer`. The `clock` only stamps records."""
        self._settings = settings
        self._tokenizer = tokenizer
        self.nodes: dict[str, NodeView] = {}  # by incarnation
        self._fleet = Fleet(settings)
        self._queue = JobQueue(settings.max_waiting_time)
        self._outbox: defaultdict[str, list[Message]] = defaultdict(list)
        self._attempts = Attempts(
            self._fleet, self.send, lambda job: self.enqueue(job, first=True), clock
        )
        self.tally = self._attempts.tally
        self._stragglers: set[NodeView] = set()
        self._patience_s = 0.0

    @property
    def regime(self) -> Regime:
        return self._fleet.regime

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def queued_tokens(self) -> int:
        return self._queue.tokens

    @property
    def can_serve(self) -> bool:
        working = NodeState.READY, NodeState.ISOLATED
        return any(n.decodes and n.status.state in working for n in self.usable_nodes())

    def usable_nodes(self) -> list[NodeView]:
        return [node for node in self.nodes.values() if node.info.tokenizer == self._tokenizer]

    def check_room(self, jobs: int = 1) -> None:
        """For new jobs. Those that come back from a failed node are never turned away."""
        if self.regime.is_asleep:
            reason = "the cluster is asleep; POST /v1/wakeup wakes it"
            raise RequestError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE)
        if self.regime.weights.id == NO_WEIGHTS:
            reason = "the cluster dropped its weights while asleep; it needs /v1/update_weights"
            raise RequestError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE)
        if self.queued and self.queued + jobs > (most := self._settings.max_queued_requests):
            raise RequestError(
                f"{self.queued:,} requests are waiting; --max-queued-requests is {most:,}",
                status=HTTPStatus.TOO_MANY_REQUESTS,
            )

    def enqueue(self, job: Job, first: bool = False) -> None:
        job.record.state = JobState.QUEUED
        self._queue.add(job, first)

    def withdraw(self, job: Job) -> None:
        """The one exit for a job, wherever it is. Followers leave the queue only with it."""
        self._queue.discard(job)
        self._attempts.withdraw(job)

    def send(self, node: NodeView, message: Message) -> None:
        if node.info.incarnation in self.nodes:
            self._outbox[node.info.incarnation].append(message)

    def adopt(self, regime: Regime) -> None:
        """Unless it knows a later one. Every node is told, whoever it came from."""
        if regime.number > self.regime.number:
            self._fleet.regime = regime
            self._stragglers, self._patience_s = set(self.nodes.values()), STRAGGLER_S
            for node in self.nodes.values():
                self._fleet.report(node, node.status)
                self.send(node, regime)

    def tick(self, elapsed_s: float) -> None:
        self._patience_s -= elapsed_s
        if self.regime.paused:
            return
        for job in self._queue.tick(elapsed_s):
            self._queue.discard(job)
            error = RequestError(
                "no node could take the request; --max-waiting-time is "
                f"{self._settings.max_waiting_time:g} s",
                status=HTTPStatus(429 if self.can_serve else 503),
            )
            for each in (job, *job.followers):
                each.fail(error)

    def node_up(self, info: NodeInfo, status: NodeStatus) -> None:
        self.nodes[info.incarnation] = node = NodeView(info, status)
        self._fleet.report(node, status)
        if status.regime < self.regime.number:
            self.send(node, self.regime)
        if info.tokenizer != self._tokenizer:
            log.warning("not using %s: its tokenizer is not this router's", info.id)
        self._enlist(node)

    def node_down(self, incarnation: str) -> None:
        node = self.nodes.pop(incarnation)
        self._outbox.pop(incarnation, None)
        self._stragglers.discard(node)
        self._fleet.remove(node)
        self._queue.bring_back(node)
        self._attempts.lose(node)

    def receive(self, incarnation: str, message: Message) -> None:
        match message:
            case NodeStatus():
                node = self.nodes[incarnation]
                before = node.is_ready * node.usable_blocks
                self._fleet.report(node, message)
                if node.is_ready * node.usable_blocks > before:
                    self._queue.bring_back(None)
                if message.state is NodeState.STALLED:
                    self._attempts.lose(node)
                if self._stragglers and message.regime == self.regime.number:
                    self._stragglers.discard(node)
            case NodeInfo():
                self._fleet.remove(node := self.nodes[incarnation])
                node.info = message
                self._enlist(node)
            case Regime():
                self.adopt(message)
            case CacheNews():
                self._fleet.hear(self.nodes[incarnation], message)
            case _:
                self._attempts.receive(message)

    def flush(self) -> dict[str, list[Message]]:
        """Places queued jobs in order, and returns the messages for each incarnation."""
        self.tally.settle()
        for node in self._queue.awaited():
            if node.can_start_soon or not node.is_ready:
                self._fleet.end_holds(node)
                self._queue.bring_back(node)
        may_place = self.regime.is_open and not (self._stragglers and self._patience_s > 0)
        while may_place and (head := self._queue.head()):
            job, ask = head
            match self._fleet.place(ask):
                case Placement() as nodes:
                    self._queue.discard(job)
                    self._attempts.start(job, ask, nodes)
                case Hold() as hold:
                    self._fleet.hold(hold)
                    self._queue.set_aside(job, hold.node)
                case Delay.NOWHERE if job.followers and self.can_serve:
                    self._queue.discard(job)
                    for each in reversed(job.disband()):
                        self.enqueue(each, first=True)
                case Delay.NOWHERE:
                    self._queue.set_aside(job, None)
                case Delay.BUSY:
                    break
        outbox, self._outbox = self._outbox, defaultdict(list)
        return outbox

    def _enlist(self, node: NodeView) -> None:
        """As it joins, and whenever its fingerprint changes."""
        if node.info.tokenizer != self._tokenizer:
            return
        for other in self.usable_nodes():
            if node.decodes != other.decodes:
                decode, prefill = (node, other) if node.decodes else (other, node)
                ours, theirs = decode.info.fingerprint, prefill.info.fingerprint
                is_current = ours.weights == theirs.weights == self.regime.weights.id
                if is_current and (difference := ours.difference(theirs)):
                    log.warning("%s cannot use %s: %s", decode.info.id, prefill.info.id, difference)
                self.send(decode, Introduce(prefill.info))
        self._fleet.add(node)
        self._queue.bring_back(None)
