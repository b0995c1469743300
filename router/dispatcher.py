"""The router as a state machine: it moves jobs from the queue to nodes, and back if those fail."""

import logging
from collections import defaultdict
from collections.abc import Callable
from http import HTTPStatus

from baton.core.checkpoint import Checkpoint
from baton.core.errors import RequestError
from baton.core.messages import CacheNews, Introduce, Message, Queued
from baton.core.move import Move
from baton.core.node import NodeInfo, NodeState, NodeStatus
from baton.core.regime import NO_WEIGHTS, Regime
from baton.core.settings import RouterSettings
from router.attempts import Attempts
from router.job import Job, JobState
from router.placement.checkpoints import ServedCheckpoint
from router.placement.fleet import Fleet
from router.placement.nodes import NodeView
from router.placement.verdicts import Delay, Hold, Placement
from router.queue import JobQueue
from router.roles.demand import Reading
from router.roles.history import History

log = logging.getLogger(__name__)

# After a change of regime, placement waits this long for the last node. Otherwise the first to be
# ready would get the whole queue.
STRAGGLER_S = 5.0
# An answer whose checkpoint has no node left waits this long, in case a node was only cut off.
STRANDED_S = 3.0


class Dispatcher:
    """Tell it what happened, then call `flush` for what to send."""

    def __init__(
        self, settings: RouterSettings, tokenizer: str = "", clock: Callable[[], float] = lambda: 0
    ) -> None:
        """It uses only the nodes that have this `tokenizer`. The `clock` only stamps records."""
        self._settings = settings
        self.served = ServedCheckpoint(tokenizer)
        self.nodes: dict[str, NodeView] = {}  # by incarnation
        self._fleet = Fleet(settings)
        self._queue = JobQueue(settings.max_waiting_time)
        self._outbox: defaultdict[str, list[Message]] = defaultdict(list)
        self._attempts = Attempts(self._fleet, self.send, self._requeue, clock)
        self.tally = self._attempts.tally
        self.moves = History()
        self._stragglers: set[NodeView] = set()
        self._patience_s = 0.0

    @property
    def regime(self) -> Regime:
        return self._fleet.regime

    @property
    def checkpoint_id(self) -> str | None:
        served = self.served.current
        return served.id(self.regime.weights) if served else None

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def queued_tokens(self) -> int:
        return self._queue.tokens

    @property
    def queued_anywhere(self) -> int:
        """In all routers, as the nodes have heard."""
        return max((node.status.queued_in_routers for node in self.nodes.values()), default=0)

    @property
    def can_serve(self) -> bool:
        working = NodeState.READY, NodeState.ISOLATED
        return any(n.decodes and n.status.state in working for n in self.usable_nodes())

    def usable_nodes(self) -> list[NodeView]:
        """Returns the nodes that have the served checkpoint."""
        return [node for node in self.nodes.values() if not node.mismatch]

    def prefer(self, own: Checkpoint) -> None:
        self.served.own = own
        self._choose_checkpoint()

    def readings(self) -> list[Reading]:
        return [Reading.of(n, self.moves.coming_role(n.info)) for n in self.usable_nodes()]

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
            self._choose_checkpoint()

    def tick(self, elapsed_s: float) -> None:
        self._patience_s -= elapsed_s
        for node in self.nodes.values():
            if node.told_queued != self.queued:
                node.told_queued = self.queued
                self.send(node, Queued(self.queued))
        if self.regime.paused:
            return
        for job in self._queue.tick(elapsed_s):
            limit_s = self._settings.max_waiting_time
            reason = f"no node could take the request; --max-waiting-time is {limit_s:g} s"
            self._give_up(job, reason, HTTPStatus(429 if self.can_serve else 503))
        if self.can_serve:
            self._give_up_stranded(elapsed_s)

    def node_up(self, info: NodeInfo, status: NodeStatus) -> None:
        self.nodes[info.incarnation] = node = NodeView(info, status)
        self._fleet.report(node, status)
        if status.regime < self.regime.number:
            self.send(node, self.regime)
        self._enlist(node)

    def node_down(self, incarnation: str) -> None:
        node = self.nodes.pop(incarnation)
        self._outbox.pop(incarnation, None)
        self._stragglers.discard(node)
        self._fleet.remove(node)
        self._queue.bring_back(node)
        self._attempts.lose(node)
        self.moves.lose(incarnation)
        self._choose_checkpoint()

    def receive(self, incarnation: str, message: Message) -> None:
        match message:
            case NodeStatus():
                node = self.nodes[incarnation]
                before, was_in_service = node.is_ready * node.usable_blocks, node.is_in_service
                self._fleet.report(node, message)
                if node.is_in_service != was_in_service:
                    self._choose_checkpoint()
                if node.is_ready * node.usable_blocks > before:
                    self._queue.bring_back(None)
                if message.state is NodeState.STALLED:
                    self._attempts.lose(node)
                if self._stragglers and message.regime == self.regime.number:
                    self._stragglers.discard(node)
            case NodeInfo():
                node = self.nodes[incarnation]
                if message.fingerprint != node.info.fingerprint:  # a new role keeps its cache
                    self._fleet.remove(node)
                node.info = message
                self._enlist(node)
            case Move():
                self.moves.hear(incarnation, message)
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
            checkpoint = job.record.checkpoint or self.served.current
            match self._fleet.place(ask, checkpoint) if checkpoint else Delay.NOWHERE:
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
        """As it joins, and whenever its fingerprint or its role changes."""
        self._choose_checkpoint()
        if not self.served.shares_tokenizer(node):
            return
        for other in filter(self.served.shares_tokenizer, self.nodes.values()):
            if node.decodes != other.decodes:
                decode, prefill = (node, other) if node.decodes else (other, node)
                ours, theirs = decode.info.fingerprint, prefill.info.fingerprint
                is_current = ours.weights == theirs.weights == self.regime.weights.id
                is_served = not (decode.mismatch or prefill.mismatch)
                if is_current and is_served and (difference := ours.difference(theirs)):
                    log.warning("%s cannot use %s: %s", decode.info.id, prefill.info.id, difference)
                self.send(decode, Introduce(prefill.info))
        self._fleet.add(node)

    def _requeue(self, job: Job) -> None:
        self._queue.bring_back(None)  # its request's other jobs may now go to another checkpoint
        self.enqueue(job, first=True)

    def _choose_checkpoint(self) -> None:
        self.served.choose(self.nodes.values(), self.regime)
        self._queue.bring_back(None)

    def _give_up_stranded(self, elapsed_s: float) -> None:
        """Fails the answers that began on a checkpoint which another has now replaced."""
        weights = self.regime.weights
        for job in self._queue.unplaceable():
            begun_on = job.record.checkpoint
            if begun_on and not self.served.can_decode(begun_on, weights):
                job.stranded_s += elapsed_s
                if job.stranded_s >= STRANDED_S:
                    reason = (
                        f"this answer began on the checkpoint {begun_on.id(weights)}, which no "
                        f"node has any longer; send the request again for {self.checkpoint_id}"
                    )
                    self._give_up(job, reason, HTTPStatus.SERVICE_UNAVAILABLE)

    def _give_up(self, job: Job, reason: str, status: HTTPStatus) -> None:
        self._queue.discard(job)
        error = RequestError(reason, status=status)
        for each in (job, *job.followers):
            each.fail(error)
