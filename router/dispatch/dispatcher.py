"""The router as a state machine: it moves sequences from the queue to nodes, and back if those fail."""

import logging
from collections import defaultdict
from collections.abc import Callable
from http import HTTPStatus

from baton.core.checkpoint import Checkpoint
from baton.core.desired_state import NO_WEIGHTS_ID, DesiredState
from baton.core.errors import RequestError
from baton.core.messages import AddPeer, KVEvents, Message, QueueLength
from baton.core.node import NodeInfo, NodeState, NodeStatus
from baton.core.role_change import RoleChange
from baton.core.settings import RouterSettings
from router.dispatch.attempts import AttemptTracker
from router.dispatch.queue import SequenceQueue
from router.dispatch.sequence import RequestState, RouterSequence
from router.placement.checkpoints import ServedCheckpoint
from router.placement.decisions import Delay, Hold, Placement
from router.placement.node_pool import NodePool
from router.placement.nodes import NodeView
from router.rebalance.demand import LoadReport
from router.rebalance.history import RoleChangeHistory

log = logging.getLogger(__name__)

# After a change of desired state, placement waits this long for the last node. Otherwise the first to be
# ready would get the whole queue.
STRAGGLER_WAIT_S = 5.0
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
        self._node_pool = NodePool(settings)
        self._queue = SequenceQueue(settings.max_waiting_time)
        self._outbox: defaultdict[str, list[Message]] = defaultdict(list)
        self._attempts = AttemptTracker(self._node_pool, self.send, self._requeue, clock)
        self.token_stats = self._attempts.token_stats
        self.role_changes = RoleChangeHistory()
        self._stragglers: set[NodeView] = set()
        self._patience_s = 0.0

    @property
    def desired_state(self) -> DesiredState:
        return self._node_pool.desired_state

    @property
    def checkpoint_id(self) -> str | None:
        served = self.served.current
        return served.id(self.desired_state.weights) if served else None

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def queued_tokens(self) -> int:
        return self._queue.tokens

    @property
    def queued_in_all_routers(self) -> int:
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

    def load_reports(self) -> list[LoadReport]:
        return [
            LoadReport.of(n, self.role_changes.coming_role(n.info)) for n in self.usable_nodes()
        ]

    def check_admission(self, sequences: int = 1) -> None:
        """For new sequences. Those that come back from a failed node are never turned away."""
        if self.desired_state.is_asleep:
            reason = "the cluster is asleep; POST /v1/wakeup wakes it"
            raise RequestError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE)
        if self.desired_state.weights.id == NO_WEIGHTS_ID:
            reason = "the cluster dropped its weights while asleep; it needs /v1/update_weights"
            raise RequestError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE)
        if self.queued and self.queued + sequences > (most := self._settings.max_queued_requests):
            raise RequestError(
                f"{self.queued:,} requests are waiting; --max-queued-requests is {most:,}",
                status=HTTPStatus.TOO_MANY_REQUESTS,
            )

    def enqueue(self, sequence: RouterSequence, first: bool = False) -> None:
        sequence.record.state = RequestState.QUEUED
        self._queue.add(sequence, first)

    def withdraw(self, sequence: RouterSequence) -> None:
        """The one exit for a sequence, wherever it is. Followers leave the queue only with it."""
        self._queue.discard(sequence)
        self._attempts.withdraw(sequence)

    def send(self, node: NodeView, message: Message) -> None:
        if node.info.incarnation in self.nodes:
            self._outbox[node.info.incarnation].append(message)

    def adopt(self, desired_state: DesiredState) -> None:
        """Unless it knows a later one. Every node is told, whoever it came from."""
        if desired_state.number > self.desired_state.number:
            self._node_pool.desired_state = desired_state
            self._stragglers, self._patience_s = set(self.nodes.values()), STRAGGLER_WAIT_S
            for node in self.nodes.values():
                self._node_pool.update_status(node, node.status)
                self.send(node, desired_state)
            self._choose_checkpoint()

    def tick(self, elapsed_s: float) -> None:
        self._patience_s -= elapsed_s
        for node in self.nodes.values():
            if node.told_queued != self.queued:
                node.told_queued = self.queued
                self.send(node, QueueLength(self.queued))
        if self.desired_state.paused:
            return
        for sequence in self._queue.tick(elapsed_s):
            limit_s = self._settings.max_waiting_time
            reason = f"no node could take the request; --max-waiting-time is {limit_s:g} s"
            self._give_up(sequence, reason, HTTPStatus(429 if self.can_serve else 503))
        if self.can_serve:
            self._give_up_stranded(elapsed_s)

    def node_up(self, info: NodeInfo, status: NodeStatus) -> None:
        self.nodes[info.incarnation] = node = NodeView(info, status)
        self._node_pool.update_status(node, status)
        if status.applied_state_number < self.desired_state.number:
            self.send(node, self.desired_state)
        self._enlist(node)

    def node_down(self, incarnation: str) -> None:
        node = self.nodes.pop(incarnation)
        self._outbox.pop(incarnation, None)
        self._stragglers.discard(node)
        self._node_pool.remove(node)
        self._queue.bring_back(node)
        self._attempts.lose(node)
        self.role_changes.lose(incarnation)
        self._choose_checkpoint()

    def receive(self, incarnation: str, message: Message) -> None:
        match message:
            case NodeStatus():
                node = self.nodes[incarnation]
                before, was_in_service = node.is_ready * node.usable_blocks, node.is_in_service
                self._node_pool.update_status(node, message)
                if node.is_in_service != was_in_service:
                    self._choose_checkpoint()
                if node.is_ready * node.usable_blocks > before:
                    self._queue.bring_back(None)
                if message.state is NodeState.STALLED:
                    self._attempts.lose(node)
                if self._stragglers and message.applied_state_number == self.desired_state.number:
                    self._stragglers.discard(node)
            case NodeInfo():
                node = self.nodes[incarnation]
                if message.fingerprint != node.info.fingerprint:  # a new role keeps its cache
                    self._node_pool.remove(node)
                node.info = message
                self._enlist(node)
            case RoleChange():
                self.role_changes.hear(incarnation, message)
            case DesiredState():
                self.adopt(message)
            case KVEvents():
                self._node_pool.update_cache_index(self.nodes[incarnation], message)
            case _:
                self._attempts.receive(message)

    def flush(self) -> dict[str, list[Message]]:
        """Places queued sequences in order, and returns the messages for each incarnation."""
        self.token_stats.settle()
        for node in self._queue.awaited():
            if node.can_start_soon or not node.is_ready:
                self._node_pool.end_holds(node)
                self._queue.bring_back(node)
        may_place = self.desired_state.is_open and not (self._stragglers and self._patience_s > 0)
        while may_place and (head := self._queue.head()):
            sequence, ask = head
            checkpoint = sequence.record.checkpoint or self.served.current
            match self._node_pool.place(ask, checkpoint) if checkpoint else Delay.NOWHERE:
                case Placement() as nodes:
                    self._queue.discard(sequence)
                    self._attempts.start(sequence, ask, nodes)
                case Hold() as hold:
                    self._node_pool.hold(hold)
                    self._queue.set_aside(sequence, hold.node)
                case Delay.NOWHERE if sequence.siblings and self.can_serve:
                    self._queue.discard(sequence)
                    for each in reversed(sequence.split()):
                        self.enqueue(each, first=True)
                case Delay.NOWHERE:
                    self._queue.set_aside(sequence, None)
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
                is_current = ours.weights == theirs.weights == self.desired_state.weights.id
                is_served = not (decode.mismatch or prefill.mismatch)
                if is_current and is_served and (difference := ours.difference(theirs)):
                    log.warning("%s cannot use %s: %s", decode.info.id, prefill.info.id, difference)
                self.send(decode, AddPeer(prefill.info))
        self._node_pool.add(node)

    def _requeue(self, sequence: RouterSequence) -> None:
        self._queue.bring_back(
            None
        )  # its request's other sequences may now go to another checkpoint
        self.enqueue(sequence, first=True)

    def _choose_checkpoint(self) -> None:
        self.served.choose(self.nodes.values(), self.desired_state)
        self._queue.bring_back(None)

    def _give_up_stranded(self, elapsed_s: float) -> None:
        """Fails the answers that began on a checkpoint which another has now replaced."""
        weights = self.desired_state.weights
        for sequence in self._queue.unplaceable():
            begun_on = sequence.record.checkpoint
            if begun_on and not self.served.can_decode(begun_on, weights):
                sequence.stranded_s += elapsed_s
                if sequence.stranded_s >= STRANDED_S:
                    reason = (
                        f"this answer began on the checkpoint {begun_on.id(weights)}, which no "
                        f"node has any longer; send the request again for {self.checkpoint_id}"
                    )
                    self._give_up(sequence, reason, HTTPStatus.SERVICE_UNAVAILABLE)

    def _give_up(self, sequence: RouterSequence, reason: str, status: HTTPStatus) -> None:
        self._queue.discard(sequence)
        error = RequestError(reason, status=status)
        for each in (sequence, *sequence.siblings):
            each.fail(error)
