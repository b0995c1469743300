"""Brings a node into the cluster's desired state, and keeps work out until it is there."""

from collections.abc import Iterator
from dataclasses import replace

from baton.core.desired_state import NO_WEIGHTS_ID, DesiredState, WeightsInfo, WorkerState
from baton.core.kv_transfer import PoolHandles
from baton.core.messages import CallReply, Command, CommandType, Refused, Submit
from baton.core.node import NodeInfo, NodeState
from baton.core.weight_updates import LoadWeights, UpdateBucket, WeightUpdateRequest
from baton.node.events import (
    Announce,
    Event,
    EvictRequests,
    Halted,
    PoolMoved,
    Received,
    Send,
    Tick,
    WeightsChanged,
    WorkerTask,
    WorkerTaskDone,
)

_HALTED = "the node is paused"


class Reconciler:
    """It stands before the door. Memory and weights change only while the node is empty."""

    def __init__(self, info: NodeInfo, pool: PoolHandles) -> None:
        self.info = info
        self.desired_state = DesiredState()
        self.reached = 0  # the last desired state that it has done all it can about
        self.pool: PoolHandles | None = pool  # None from the moment that it starts to go
        self._condition = WorkerState(info.fingerprint.weights, False, pool)
        self._grace_s = 0.0
        self._is_halted = self._is_refitting = False
        self._loading: list[WeightsInfo] = []  # of each chore in hand that writes weights
        self._failure: str | None = None  # of a refit under this desired_state
        self._waiters: dict[tuple[str, int], float] = {}  # with the time that each has left
        self.state = self._state()

    @property
    def has_business(self) -> bool:
        return self.reached < self.desired_state.number or bool(self._waiters)

    def handle(self, event: Event) -> Iterator[Event | Send | WorkerTask]:
        match event:
            case Received(router, Submit() as submit) if not self._takes(submit):
                yield Send(router, Refused(submit.attempt))
            case Received(_, DesiredState() as desired_state):
                if desired_state.number > self.desired_state.number:
                    self.desired_state, self._grace_s, self._failure = (
                        desired_state,
                        desired_state.grace_s,
                        None,
                    )
                    yield Announce(desired_state)
                    yield from self._take_stock()
            case Received(peer, Command(number, CommandType.WAIT_CONVERGED, timeout_s)):
                self._waiters[peer, number] = timeout_s
            case Received(peer, errand) if isinstance(errand, WeightUpdateRequest):
                yield self._run(peer, errand)
            case WorkerTaskDone():
                yield from self._finish(event)
            case Tick(elapsed_s):
                self._grace_s -= elapsed_s
                self._waiters = {key: left_s - elapsed_s for key, left_s in self._waiters.items()}
                yield from self._take_stock()
                yield event
            case _:
                yield event

    def advance(self, is_empty: bool, quarantined: int) -> Iterator[Event | Send | WorkerTask]:
        """Takes the next step towards the desired state, and answers those who wait for it."""
        obstacle = None
        if self._is_refitting:
            obstacle = "it is still moving memory"
        elif self._is_loading_others:
            obstacle = "it is still loading earlier weights"
        elif self.state is not NodeState.READY and not is_empty:
            obstacle = "it still has work in hand"
        elif self._needs_refit and not self._failure:
            if self.desired_state.pool_asleep and quarantined:
                obstacle = f"{quarantined:,} of its blocks are quarantined, so its pool has to stay"
            else:
                obstacle = "it is still moving memory"
                yield from self._refit()
        if not obstacle:
            self.reached = self.desired_state.number
        for (peer, number), left_s in list(self._waiters.items()):
            if not obstacle or left_s <= 0:
                del self._waiters[peer, number]
                yield Send(peer, CallReply(number, obstacle or self._failure))

    @property
    def _is_loading_others(self) -> bool:
        return any(weights.id != self.desired_state.weights.id for weights in self._loading)

    @property
    def _needs_refit(self) -> bool:
        now, desired_state = self._condition, self.desired_state
        return (
            now.weights_id not in (desired_state.weights.id, NO_WEIGHTS_ID)
            or now.weights_asleep != desired_state.weights_asleep
            or (now.pool is None) != desired_state.pool_asleep
        )

    def _takes(self, submit: Submit) -> bool:
        return self.state is NodeState.READY and submit.weights_id == self._condition.weights_id

    def _run(self, peer: str, errand: WeightUpdateRequest) -> Send | WorkerTask:
        if isinstance(errand, LoadWeights | UpdateBucket):
            if errand.weights.id != self.desired_state.weights.id:
                return Send(
                    peer, CallReply(errand.number, "the cluster has moved on to other weights")
                )
            is_behind = self._is_refitting or self._needs_refit or self._is_loading_others
            if is_behind or self.desired_state.weights_asleep:
                return Send(peer, CallReply(errand.number, "it is not ready for weights"))
            self._loading.append(errand.weights)
        return WorkerTask(errand, peer)

    def _refit(self) -> Iterator[Event | WorkerTask]:
        self._is_refitting = True
        if self.desired_state.pool_asleep and self.pool:
            self.pool = None
            yield PoolMoved(None)
        yield WorkerTask(self.desired_state)

    def _finish(self, done: WorkerTaskDone) -> Iterator[Event | Send]:
        task, self._condition = done.task.request, done.state
        if isinstance(task, LoadWeights | UpdateBucket):
            self._loading.remove(task.weights)
        if isinstance(task, DesiredState):
            self._is_refitting = False
            self._failure = done.error if task == self.desired_state else None
        else:
            yield Send(done.task.peer, CallReply(task.number, done.error, done.result))
        if (held := done.state.weights_id) != self.info.fingerprint.weights:
            weights = (
                self.desired_state.weights
                if held == self.desired_state.weights.id
                else WeightsInfo(held)
            )
            checkpoint = self.info.checkpoint.id(weights)
            named = replace(self.info.fingerprint, checkpoint=checkpoint, weights=held)
            self.info = replace(self.info, fingerprint=named)
            yield WeightsChanged(self.info)
            yield Announce(self.info)
        if not self._is_refitting and done.state.pool != self.pool:
            self.pool = done.state.pool
            yield PoolMoved(self.pool)
        yield from self._take_stock()

    def _take_stock(self) -> Iterator[Event]:
        """While the grace lasts, grants are still served: they belong to work in hand."""
        self.state = self._state()
        may_go_on = self.state is NodeState.PAUSED and self._grace_s > 0 and not self._is_refitting
        is_halted = self.state is not NodeState.READY and not may_go_on
        if is_halted != self._is_halted:
            self._is_halted = is_halted
            yield Halted(_HALTED if is_halted else None)
            if is_halted:
                yield EvictRequests(_HALTED)

    def _state(self) -> NodeState:
        now, desired_state = self._condition, self.desired_state
        if desired_state.is_asleep or now.weights_asleep or not self.pool:
            return NodeState.ASLEEP
        if now.weights_id != desired_state.weights.id or now.weights_id == NO_WEIGHTS_ID:
            return NodeState.STALE
        return NodeState.PAUSED if desired_state.paused or self._is_refitting else NodeState.READY
