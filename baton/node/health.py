"""A node's health, as its front process sees it from rank 0's heartbeats."""

import time

from baton.core.liveness import NODE_SILENCE_S
from baton.core.node import NodeState
from baton.telemetry.node_metrics import NodeSnapshot


class HealthState:
    """Holds the last heartbeat, and answers health probes from it. Any thread may read it."""

    def __init__(self) -> None:
        self._state: NodeState | None = None  # until a rank serves
        self._updated_s = 0.0
        self.snapshot: NodeSnapshot | None = None  # from the last heartbeat
        self.is_leaving = False

    def update(self, state: NodeState | None, snapshot: NodeSnapshot | None = None) -> None:
        self._updated_s, self._state, self.snapshot = time.monotonic(), state, snapshot

    @property
    def state(self) -> str:
        """The rank's own `NodeState`, unless it has not started or has stopped reporting."""
        if self._state is None:
            return "starting"
        if time.monotonic() - self._updated_s > NODE_SILENCE_S:
            return "frozen"
        return NodeState.DRAINING if self.is_leaving else self._state

    @property
    def is_stuck(self) -> bool:
        return self.state in ("frozen", NodeState.STALLED)

    @property
    def is_healthy(self) -> bool:
        return self._state is not None and not self.is_stuck

    @property
    def is_ready(self) -> bool:
        return self.state not in ("starting", NodeState.DRAINING)
