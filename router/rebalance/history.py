"""The role changes that nodes have reported to this router."""

from dataclasses import replace
from typing import NamedTuple

from cachetools import FIFOCache

from baton.core.node import NodeInfo, NodeRole
from baton.core.role_change import RoleChange, RoleChangeState

MAX_RECENT_CHANGES = 100
_MAX_REMEMBERED_NODES = 4096


class _AssignedRole(NamedTuple):
    incarnation: str
    initial_role: NodeRole  # from the node's flags
    role: NodeRole


class RoleChangeHistory:
    """Keeps the recent role changes, and each node's last role to restore it after a restart."""

    def __init__(self) -> None:
        self.under_way: dict[str, RoleChange] = {}  # by incarnation
        self._recent: dict[str, RoleChange] = {}  # by nonce
        self._assigned: FIFOCache[str, _AssignedRole] = FIFOCache(_MAX_REMEMBERED_NODES)  # by id

    def recent(self) -> list[RoleChange]:
        """Returns the recent changes, with the newest last."""
        return sorted(self._recent.values(), key=lambda change: change.ordered_unix_s)

    def state_of(self, change: RoleChange) -> RoleChangeState:
        """Returns the last state that was reported for this change."""
        return self._recent.get(change.nonce, change).state

    def record(self, incarnation: str, change: RoleChange) -> None:
        self._recent[change.nonce] = change
        if len(self._recent) > MAX_RECENT_CHANGES:
            del self._recent[self.recent()[0].nonce]
        if change.state is RoleChangeState.DRAINING:
            self.under_way[incarnation] = change
        else:
            self.under_way.pop(incarnation, None)
        if change.state is RoleChangeState.DONE:
            initial_role, before = change.source, self._assigned.get(change.node_id)
            if before and before.incarnation == incarnation:
                initial_role = before.initial_role
            self._assigned[change.node_id] = _AssignedRole(incarnation, initial_role, change.target)

    def node_lost(self, incarnation: str) -> None:
        """Marks the node's change as failed. If it was only cut off, it will report again."""
        if change := self.under_way.get(incarnation):
            self.record(incarnation, replace(change, state=RoleChangeState.FAILED))

    def coming_role(self, node: NodeInfo) -> NodeRole:
        """Returns the role that the node will have after its change, or else its present role."""
        change = self.under_way.get(node.incarnation)
        return change.target if change else node.role

    def role_to_restore(self, node: NodeInfo) -> NodeRole | None:
        """Returns the role that the node had been given, if it restarted with the same flags."""
        assigned = self._assigned.get(node.id)
        if not assigned or assigned.incarnation == node.incarnation:
            return None
        return assigned.role if assigned.initial_role is node.role is not assigned.role else None

    def forget_role(self, node: NodeInfo) -> None:
        del self._assigned[node.id]
