"""Admits or refuses new work, and carries out drains, role changes and isolation."""

from dataclasses import replace
from math import inf

from baton.core.messages import (
    Abort,
    CallReply,
    Command,
    CommandType,
    Ended,
    FailureCause,
    Grant,
    Refused,
    SetRole,
    Submit,
)
from baton.core.role_change import RoleChange, RoleChangeState
from baton.node.event_bus import Effects, EventBus
from baton.node.events import PeerLost, Send, Tick
from baton.node.internal_events import (
    EvictRequests,
    GrantArrived,
    RequestAdmitted,
    RoleChangeUpdated,
    WeightsChanged,
)
from baton.node.lifecycle import DRAINING_REASON, Drain, Isolation, Lifecycle, Trigger

_LEAVING = "the node is leaving"


class AdmissionController:
    """Applies the lifecycle to each new request and grant, and drives its drain and isolation."""

    def __init__(self, lifecycle: Lifecycle, weights_id: str) -> None:
        self._lifecycle = lifecycle
        self._drain, self._isolation = lifecycle.drain, lifecycle.isolation
        self._weights_id = weights_id
        self._role_change: RoleChange | None = None
        # The time that running requests have left, before they are evicted.
        self._drain_grace_s = self._role_change_grace_s = inf
        self._isolated_request: RequestAdmitted | None = None  # set in `Isolation.WAITING`

    def register(self, bus: EventBus) -> None:
        bus.on_message(Submit, self._on_submit)
        bus.on_message(Grant, self._on_grant)
        bus.on_message(Abort, self._on_abort)
        bus.on_command(CommandType.DRAIN, self._on_drain)
        bus.on_command(CommandType.UNDRAIN, self._on_undrain)
        bus.on_command(CommandType.LEAVE, self._on_leave)
        bus.on_message(SetRole, self._on_set_role)
        bus.on_event(EvictRequests, self._evict_isolated_request)
        bus.on_event(WeightsChanged, self._on_weights_changed)
        bus.on_event(PeerLost, self._on_peer_lost)
        bus.on_event(Tick, lambda tick: self._count_down(tick.elapsed_s))

    @property
    def waits_for_idle(self) -> bool:
        return self._role_change is not None or self._isolation.state is not Isolation.NONE

    def on_idle(self) -> Effects:
        """Starts or ends an isolation, and completes a role change, now that no work is left."""
        if self._isolation.allows(Trigger.BECAME_IDLE):
            self._isolation.fire(Trigger.BECAME_IDLE)
            request, self._isolated_request = self._isolated_request, None
            if request:
                yield request
        yield from self._complete_role_change()

    def _on_submit(self, router: str, submit: Submit) -> Effects:
        if not self._lifecycle.takes_requests or submit.weights_id != self._weights_id:
            yield Send(router, Refused(submit.attempt))
        elif submit.isolate:
            self._isolation.fire(Trigger.ISOLATE)
            self._isolated_request = RequestAdmitted(router, submit)
        else:
            yield RequestAdmitted(router, submit)

    def _on_grant(self, peer: str, grant: Grant) -> Effects:
        yield GrantArrived(peer, grant, self._lifecycle.grant_refusal)

    def _on_weights_changed(self, event: WeightsChanged) -> None:
        self._weights_id = event.fingerprint.weights

    def _on_abort(self, router: str, abort: Abort) -> Effects:
        request = self._isolated_request
        if request and request.router == router and abort == Abort(request.submit.attempt):
            self._cancel_isolation()
            yield Send(router, Ended(abort.attempt))

    def _on_peer_lost(self, event: PeerLost) -> None:
        if self._isolated_request and self._isolated_request.router == event.peer:
            self._cancel_isolation()

    def _evict_isolated_request(self, event: EvictRequests) -> Effects:
        if request := self._isolated_request:
            self._cancel_isolation()
            ended = Ended(request.submit.attempt, error=event.reason, cause=FailureCause.DRAIN)
            yield Send(request.router, ended)

    def _cancel_isolation(self) -> None:
        self._isolation.fire(Trigger.ISOLATION_CANCELLED)
        self._isolated_request = None

    def _on_drain(self, peer: str, command: Command) -> Effects:
        self._drain.fire(Trigger.DRAIN)
        yield from self._start_grace_period(peer, command)

    def _on_leave(self, peer: str, command: Command) -> Effects:
        self._drain.fire(Trigger.LEAVE)
        yield from self._end_role_change(RoleChangeState.FAILED)
        yield from self._start_grace_period(peer, command)

    def _start_grace_period(self, peer: str, command: Command) -> Effects:
        self._drain_grace_s = min(self._drain_grace_s, command.timeout_s)
        yield from self._count_down(0.0)
        yield Send(peer, CallReply(command.number))

    def _on_undrain(self, peer: str, command: Command) -> Effects:
        if not self._drain.allows(Trigger.UNDRAIN):
            yield Send(peer, CallReply(command.number, _LEAVING))
            return
        self._drain.fire(Trigger.UNDRAIN)
        self._drain_grace_s = inf
        yield from self._end_role_change(RoleChangeState.FAILED)
        yield Send(peer, CallReply(command.number))

    def _on_set_role(self, peer: str, call: SetRole) -> Effects:
        if not self._drain.allows(Trigger.SET_ROLE):
            earlier = self._role_change
            error = f"it is still moving to {earlier.target}" if earlier else _LEAVING
            yield Send(peer, CallReply(call.number, error))
            return
        self._drain.fire(Trigger.SET_ROLE)
        self._role_change, self._role_change_grace_s = call.change, call.grace_s
        yield RoleChangeUpdated(call.change)
        if call.change.needs_drain:
            yield from self._count_down(0.0)
        else:
            yield from self._complete_role_change()
        yield Send(peer, CallReply(call.number))

    def _complete_role_change(self) -> Effects:
        if self._drain.allows(Trigger.ROLE_CHANGED):
            self._drain.fire(Trigger.ROLE_CHANGED)
            yield from self._end_role_change(RoleChangeState.DONE)

    def _end_role_change(self, state: RoleChangeState) -> Effects:
        if change := self._role_change:
            self._role_change, self._role_change_grace_s = None, inf
            yield RoleChangeUpdated(replace(change, state=state))

    def _count_down(self, elapsed_s: float) -> Effects:
        """Runs down a drain's grace period, and evicts the remaining requests when it ends."""
        if self._drain.state is Drain.NONE:
            return
        evict = EvictRequests(DRAINING_REASON, keeps_kv=True)
        yield from self._evict_isolated_request(evict)  # it has not started, so it gets no grace
        self._drain_grace_s -= elapsed_s
        self._role_change_grace_s -= elapsed_s
        if min(self._drain_grace_s, self._role_change_grace_s) <= 0:
            yield evict
