"""A node's change of role."""

from dataclasses import dataclass
from enum import StrEnum

from baton.core.node import NodeRole


class RoleChangeState(StrEnum):
    """How far a change of role has come."""

    DRAINING = "draining"
    DONE = "done"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class RoleChange:
    """One change of a node's role. A router orders it, and the node reports it to all routers."""

    nonce: str
    node_id: str
    source: NodeRole
    target: NodeRole
    reason: str
    ordered_unix_s: float  # only for display
    state: RoleChangeState = RoleChangeState.DRAINING

    @property
    def needs_drain(self) -> bool:
        """False between the decode and mixed roles, since routers send both the same work."""
        return NodeRole.PREFILL in (self.source, self.target)
