"""Brings a node into the cluster's regime, and keeps work out until it is there."""

from collections.abc import Iterator
from dataclasses import replace

from baton.core.errands import Errand, Fetch, Pour
from baton.core.messages import Command, Done, Refused, Submit, Verb
from baton.core.node import NodeInfo, NodeState
from baton.core.regime import NO_WEIGHTS, Regime, Weights
from baton.core.shipping import NodePool
from baton.node.events import (
    Announce,
    Chore,
    ChoreDone,
    Condition,
    Event,
    Halted,
    HandBack,
    PoolMoved,
    Received,
    Send,
    Tick,
    WeightsChanged,
)

_HALTED = "the node is paused"


class Keeper:
    """It stands before the door. Memory and weights change only while the node is empty."""

    def __init__(self, info: NodeInfo, pool: NodePool) -> None:
        self.info = info
        self.regime = Regime()
        self.reached = 0  # the last regime that it has done all it can about
        self.pool: NodePool | None = pool  # None from the moment that it starts to go
        self._condition = Condition(info.fingerprint.weights, False, pool)
        self._grace_s = 0.0
        self._is_halted = self._is_refitting = False
        self._loading: list[Weights] = []  # of each chore in hand that writes weights
        self._failure: str | None = None  # of a refit under this regime
        self._waiters: dict[tuple[str, int], float] = {}  # with the time that each has left
        self.state = self._state()

    @property
    def has_business(self) -> bool:
        return self.reached < self.regime.number or bool(self._waiters)

    def handle(self, event: Event) -> Iterator[Event | Send | Chore]:
        match event:
            case Received(router, Submit() as submit) if not self._takes(submit):
                yield Send(router, Refused(submit.attempt))
            case Received(_, Regime() as regime):
                if regime.number > self.regime.number:
                    self.regime, self._grace_s, self._failure = regime, regime.grace_s, None
                    yield Announce(regime)
                    yield from self._take_stock()
            case Received(peer, Command(number, Verb.SETTLE, timeout_s)):
                self._waiters[peer, number] = timeout_s
            case Received(peer, errand) if isinstance(errand, Errand):
                yield self._run(peer, errand)
            case ChoreDone():
                yield from self._finish(event)
            case Tick(elapsed_s):
                self._grace_s -= elapsed_s
                self._waiters = {key: left_s - elapsed_s for key, left_s in self._waiters.items()}
                yield from self._take_stock()
                yield event
            case _:
                yield event

    def advance(self, is_empty: bool, quarantined: int) -> Iterator[Event | Send | Chore]:
        """Takes the next step towards the regime, and answers those who wait for it."""
        obstacle = None
        if self._is_refitting:
            obstacle = "it is still moving memory"
        elif self._is_loading_others:
            obstacle = "it is still loading earlier weights"
        elif self.state is not NodeState.READY and not is_empty:
            obstacle = "it still has work in hand"
        elif self._needs_refit and not self._failure:
            if self.regime.pool_asleep and quarantined:
                obstacle = f"{quarantined:,} of its blocks are quarantined, so its pool has to stay"
            else:
                obstacle = "it is still moving memory"
                yield from self._refit()
        if not obstacle:
            self.reached = self.regime.number
        for (peer, number), left_s in list(self._waiters.items()):
            if not obstacle or left_s <= 0:
                del self._waiters[peer, number]
                yield Send(peer, Done(number, obstacle or self._failure))

    @property
    def _is_loading_others(self) -> bool:
        return any(weights.id != self.regime.weights.id for weights in self._loading)

    @property
    def _needs_refit(self) -> bool:
        now, regime = self._condition, self.regime
        return (
            now.weights_id not in (regime.weights.id, NO_WEIGHTS)
            or now.weights_asleep != regime.weights_asleep
            or (now.pool is None) != regime.pool_asleep
        )

    def _takes(self, submit: Submit) -> bool:
        return self.state is NodeState.READY and submit.weights_id == self._condition.weights_id

    def _run(self, peer: str, errand: Errand) -> Send | Chore:
        if isinstance(errand, Fetch | Pour):
            if errand.weights.id != self.regime.weights.id:
                return Send(peer, Done(errand.number, "the cluster has moved on to other weights"))
            is_behind = self._is_refitting or self._needs_refit or self._is_loading_others
            if is_behind or self.regime.weights_asleep:
                return Send(peer, Done(errand.number, "it is not ready for weights"))
            self._loading.append(errand.weights)
        return Chore(errand, peer)

    def _refit(self) -> Iterator[Event | Chore]:
        self._is_refitting = True
        if self.regime.pool_asleep and self.pool:
            self.pool = None
            yield PoolMoved(None)
        yield Chore(self.regime)

    def _finish(self, done: ChoreDone) -> Iterator[Event | Send]:
        task, self._condition = done.chore.task, done.condition
        if isinstance(task, Fetch | Pour):
            self._loading.remove(task.weights)
        if isinstance(task, Regime):
            self._is_refitting = False
            self._failure = done.error if task == self.regime else None
        else:
            yield Send(done.chore.peer, Done(task.number, done.error, done.answer))
        if (held := done.condition.weights_id) != self.info.fingerprint.weights:
            weights = self.regime.weights if held == self.regime.weights.id else Weights(held)
            checkpoint = self.info.checkpoint.id(weights)
            named = replace(self.info.fingerprint, checkpoint=checkpoint, weights=held)
            self.info = replace(self.info, fingerprint=named)
            yield WeightsChanged(self.info)
            yield Announce(self.info)
        if not self._is_refitting and done.condition.pool != self.pool:
            self.pool = done.condition.pool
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
                yield HandBack(_HALTED)

    def _state(self) -> NodeState:
        now, regime = self._condition, self.regime
        if regime.is_asleep or now.weights_asleep or not self.pool:
            return NodeState.ASLEEP
        if now.weights_id != regime.weights.id or now.weights_id == NO_WEIGHTS:
            return NodeState.STALE
        return NodeState.PAUSED if regime.paused or self._is_refitting else NodeState.READY
