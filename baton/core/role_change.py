"""A node's change of role."""

from dataclasses import dataclass
from enum import StrEnum

from baton.core.node import NodeRole


class RoleChangeState(StrEnum):
    DRAINING = "draining"
    DONE = "done"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class RoleChange:
    """A router orders it. The node carries it out, and tells all its routers how it stands."""

    nonce: str
    node_id: str
    source: NodeRole
    target: NodeRole
    reason: str
    ordered_unix_s: float  # only to be shown
    state: RoleChangeState = RoleChangeState.DRAINING

    @property
    def needs_drain(self) -> bool:
        """Routers send decode and mixed nodes the same work."""
        return NodeRole.PREFILL in (self.source, self.target)
