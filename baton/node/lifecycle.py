"""Decides whether a node takes work: not while it drains or moves, or keeps a request alone."""

from collections.abc import Iterator
from dataclasses import replace

from baton.core.messages import (
    Abort,
    CallReply,
    Command,
    CommandType,
    Ended,
    FailureCause,
    Refused,
    SetRole,
    Submit,
)
from baton.core.node import NodeState
from baton.core.role_change import RoleChange, RoleChangeState
from baton.node.events import (
    DoorMoved,
    Event,
    EvictRequests,
    MoveChanged,
    PeerLost,
    Received,
    Send,
    Tick,
)

_DRAINING = "the node is draining"


class Lifecycle:
    """It stands before the roles: it answers some events itself, and passes on the rest."""

    def __init__(self) -> None:
        self._grace_s: float | None = None  # what is left of it, in a drain
        self._move: RoleChange | None = None  # a drain of its own, which ends in another role
        self._move_grace_s = 0.0
        self.is_leaving = False  # it exits once it is empty
        self._waiting: tuple[str, Submit] | None = None  # to have the node to itself
        self._is_occupied = False

    @property
    def state(self) -> NodeState:
        if self._grace_s is not None or self._move:
            return NodeState.DRAINING
        return NodeState.ISOLATED if self._waiting or self._is_occupied else NodeState.READY

    def handle(self, event: Event) -> Iterator[Event | Send]:
        before = self.state
        yield from self._handle(event)
        yield from self._tell_change(before)

    def node_is_idle(self) -> Iterator[Event]:
        before, waiting = self.state, self._waiting
        self._waiting, self._is_occupied = None, waiting is not None
        if waiting:
            yield Received(*waiting)
        yield from self._end_move(RoleChangeState.DONE)
        yield from self._tell_change(before)

    def _tell_change(self, before: NodeState) -> Iterator[Event]:
        if (state := self.state) is not before:
            yield DoorMoved(None if state is NodeState.READY else f"the node is {state}")

    def _handle(self, event: Event) -> Iterator[Event | Send]:
        match event:
            case Received(router, Submit(attempt)) if self.state is not NodeState.READY:
                yield Send(router, Refused(attempt))
            case Received(router, Submit(isolate=True) as submit):
                self._waiting = router, submit
            case Received(router, Abort(attempt, None)) if self._is_waiting(router, attempt):
                self._waiting = None
                yield Send(router, Ended(attempt))
            case Received(
                peer,
                Command(number, CommandType.DRAIN | CommandType.LEAVE as command_type, grace_s),
            ):
                self._grace_s = grace_s if self._grace_s is None else min(grace_s, self._grace_s)
                if command_type is CommandType.LEAVE:
                    self.is_leaving = True
                    yield from self._end_move(RoleChangeState.FAILED)
                yield from self._count_down(0.0)
                yield Send(peer, CallReply(number))
            case Received(peer, Command(number, CommandType.UNDRAIN)):
                if not self.is_leaving:
                    self._grace_s = None
                yield from self._end_move(RoleChangeState.FAILED)
                yield Send(
                    peer, CallReply(number, "the node is leaving" if self.is_leaving else None)
                )
            case Received(peer, SetRole(number)) if self.is_leaving:
                yield Send(peer, CallReply(number, "the node is leaving"))
            case Received(peer, SetRole(number)) if self._move:
                yield Send(peer, CallReply(number, f"it is still moving to {self._move.target}"))
            case Received(peer, SetRole(number, move, grace_s)):
                self._move, self._move_grace_s = move, grace_s
                yield MoveChanged(move)
                yield from (
                    self._count_down(0.0)
                    if move.needs_drain
                    else self._end_move(RoleChangeState.DONE)
                )
                yield Send(peer, CallReply(number))
            case EvictRequests(reason):
                yield from self._turn_away(reason)
                yield event
            case Tick(elapsed_s):
                yield from self._count_down(elapsed_s)
                yield event
            case PeerLost(peer) if self._waiting and self._waiting[0] == peer:
                self._waiting = None
                yield event
            case _:
                yield event

    def _is_waiting(self, router: str, attempt: int) -> bool:
        return bool(
            self._waiting and (self._waiting[0], self._waiting[1].attempt) == (router, attempt)
        )

    def _turn_away(self, reason: str) -> Iterator[Send]:
        if self._waiting:
            (router, submit), self._waiting = self._waiting, None
            yield Send(router, Ended(submit.attempt, error=reason, cause=FailureCause.DRAIN))

    def _end_move(self, state: RoleChangeState) -> Iterator[Event]:
        if move := self._move:
            self._move = None
            yield MoveChanged(replace(move, state=state))

    def _count_down(self, elapsed_s: float) -> Iterator[Event | Send]:
        if self.state is not NodeState.DRAINING:
            return
        yield from self._turn_away(_DRAINING)
        self._move_grace_s -= elapsed_s
        is_over = bool(self._move) and self._move_grace_s <= 0
        if self._grace_s is not None:
            self._grace_s -= elapsed_s
            is_over |= self._grace_s <= 0
        if is_over:
            yield EvictRequests(_DRAINING)
