"""The moves that a router has heard of from its nodes."""

from dataclasses import replace
from typing import NamedTuple

from baton.core.move import Move, MoveState
from baton.core.node import NodeInfo, NodeRole

RECENT_MOVES = 100
_REMEMBERED_NODES = 4096


class _Moved(NamedTuple):
    incarnation: str
    first_role: NodeRole
    role: NodeRole


class History:
    def __init__(self) -> None:
        self._recent: dict[str, Move] = {}  # by nonce
        self.under_way: dict[str, Move] = {}  # by incarnation
        self._moved: dict[str, _Moved] = {}  # by node id

    def recent(self) -> list[Move]:
        """The newest last."""
        return sorted(self._recent.values(), key=lambda move: move.ordered_unix_s)

    def latest(self, move: Move) -> Move:
        return self._recent.get(move.nonce, move)

    def hear(self, incarnation: str, move: Move) -> None:
        self._recent[move.nonce] = move
        if len(self._recent) > RECENT_MOVES:
            del self._recent[self.recent()[0].nonce]
        if move.state is MoveState.DRAINING:
            self.under_way[incarnation] = move
        else:
            self.under_way.pop(incarnation, None)
        if move.state is MoveState.DONE:
            before = self._moved.pop(move.node_id, None)
            first = before.first_role if before and before.incarnation == incarnation else None
            self._moved[move.node_id] = _Moved(incarnation, first or move.source, move.target)
            if len(self._moved) > _REMEMBERED_NODES:
                del self._moved[next(iter(self._moved))]

    def lose(self, incarnation: str) -> None:
        """If the node was only cut off, it will say how the move really ended."""
        if move := self.under_way.get(incarnation):
            self.hear(incarnation, replace(move, state=MoveState.FAILED))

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
