"""A whole node as a state machine: a scheduler and its roles. Events in, actions out."""

from collections.abc import Iterable, Iterator

from baton.core.messages import Subscribe
from baton.core.node import NodeInfo, NodeState, NodeStatus
from baton.engine.scheduler import Scheduler
from baton.node.events import (
    Action,
    Event,
    Launch,
    PeerLost,
    Received,
    Sampled,
    Send,
    StepDone,
    Tick,
)
from baton.node.role import Role

# Far above any honest step, a long chunk of a large model on a laptop included.
STALL_AFTER_S = 300.0


class NodeMachine:
    def __init__(self, info: NodeInfo, scheduler: Scheduler, roles: Iterable[Role]) -> None:
        self._info = info
        self._scheduler = scheduler
        self._roles = tuple(roles)
        self._routers: set[str] = set()
        self._step_age_s = 0.0

    def turn(self, events: Iterable[Event]) -> list[Action]:
        """Applies the events, launches what can be launched, and tells routers how things stand."""
        actions = [action for event in events for action in self._handle(event)]
        for role in self._roles:
            role.admit()
        while step := self._scheduler.schedule():
            shipments = [shipment for role in self._roles for shipment in role.shipments()]
            actions.append(Launch(step, tuple(shipments)))
        status = self.status()
        return actions + [Send(router, status) for router in self._routers]

    def status(self) -> NodeStatus:
        scheduler = self._scheduler
        return NodeStatus(
            state=NodeState.STALLED if self._step_age_s > STALL_AFTER_S else NodeState.READY,
            running=len(scheduler.running),
            waiting=len(scheduler.preempted) + sum(role.waiting for role in self._roles),
            blocks=scheduler.pool.counts(),
            room=scheduler.room,
            computed_tokens=scheduler.computed_tokens,
            preemptions=scheduler.preemptions,
        )

    def _handle(self, event: Event) -> Iterator[Action]:
        match event:
            case StepDone(step, result):
                self._step_age_s = 0.0
                event = Sampled(self._scheduler.finish(step, result))
            case Tick(elapsed_s) if self._scheduler.steps_in_flight:
                self._step_age_s += elapsed_s
            case Received(peer, Subscribe()):
                self._routers.add(peer)
                yield Send(peer, self._info)
            case PeerLost(peer):
                self._routers.discard(peer)
        for role in self._roles:
            yield from role.handle(event)
