"""The moves that a router has heard of from its nodes."""

from dataclasses import replace
from typing import NamedTuple

from baton.core.node import NodeInfo, NodeRole
from baton.core.role_change import RoleChange, RoleChangeState

MAX_RECENT_CHANGES = 100
_REMEMBERED_NODES = 4096


class _Moved(NamedTuple):
    incarnation: str
    first_role: NodeRole
    role: NodeRole


class RoleChangeHistory:
    def __init__(self) -> None:
        self._recent: dict[str, RoleChange] = {}  # by nonce
        self.under_way: dict[str, RoleChange] = {}  # by incarnation
        self._moved: dict[str, _Moved] = {}  # by node id

    def recent(self) -> list[RoleChange]:
        """The newest last."""
        return sorted(self._recent.values(), key=lambda move: move.ordered_unix_s)

    def latest(self, move: RoleChange) -> RoleChange:
        return self._recent.get(move.nonce, move)

    def hear(self, incarnation: str, move: RoleChange) -> None:
        self._recent[move.nonce] = move
        if len(self._recent) > MAX_RECENT_CHANGES:
            del self._recent[self.recent()[0].nonce]
        if move.state is RoleChangeState.DRAINING:
            self.under_way[incarnation] = move
        else:
            self.under_way.pop(incarnation, None)
        if move.state is RoleChangeState.DONE:
            before = self._moved.pop(move.node_id, None)
            first = before.first_role if before and before.incarnation == incarnation else None
            self._moved[move.node_id] = _Moved(incarnation, first or move.source, move.target)
            if len(self._moved) > _REMEMBERED_NODES:
                del self._moved[next(iter(self._moved))]

    def lose(self, incarnation: str) -> None:
        """If the node was only cut off, it will say how the move really ended."""
        if move := self.under_way.get(incarnation):
            self.hear(incarnation, replace(move, state=RoleChangeState.FAILED))

    def coming_role(self, node: NodeInfo) -> NodeRole:
        move = self.under_way.get(node.incarnation)
        return move.target if move else node.role

    def lost_role(self, node: NodeInfo) -> NodeRole | None:
        """The role that a move gave it, if it has since restarted with the same flags."""
        moved = self._moved.get(node.id)
        if not moved or moved.incarnation == node.incarnation:
            return None
        return moved.role if moved.first_role is node.role is not moved.role else None

    def forget_role(self, node: NodeInfo) -> None:
        del self._moved[node.id]
