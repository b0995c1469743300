"""What a front knows of its rank's health, without having to ask it."""

import time

from baton.core.node import NodeState
from baton.telemetry.node_metrics import NodeSnapshot

# A rank gives its state every second, however busy its engine is.
SILENCE_S = 8.0


class HealthState:
    """Any thread may read it."""

    def __init__(self) -> None:
        self._state: NodeState | None = None  # until a rank serves
        self._heard_s = 0.0
        self.report: NodeSnapshot | None = None  # from its last pulse
        self.is_leaving = False

    def update(self, state: NodeState | None, report: NodeSnapshot | None = None) -> None:
        self._heard_s, self._state, self.report = time.monotonic(), state, report

    @property
    def state(self) -> str:
        if self._state is None:
            return "starting"
        if time.monotonic() - self._heard_s > SILENCE_S:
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
