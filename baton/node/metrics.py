"""A node's own Prometheus metrics, from its rank's last heartbeat."""

from dataclasses import dataclass

from baton.core.node import NodeRole
from baton.core.settings import MetricsStyle
from baton.node.health import HealthState
from baton.telemetry.compat_metrics import ServerStats, add_compat_metrics
from baton.telemetry.metrics import MetricsPage
from baton.telemetry.node_metrics import add_node_metrics, add_node_state


@dataclass(frozen=True)
class NodeMetrics:
    """Renders the `/metrics` page of one node."""

    id: str
    role: NodeRole  # shown until the first heartbeat
    model: str
    style: MetricsStyle

    def render(self, health: HealthState) -> bytes:
        page = MetricsPage()
        snapshot = health.snapshot
        add_node_state(page, self.id, snapshot.info.role if snapshot else self.role, health.state)
        if snapshot:
            add_node_metrics(page, snapshot)
            server = ServerStats(
                self.model, snapshot.status.running, snapshot.status.waiting, [snapshot]
            )
            add_compat_metrics(page, self.style, server)
        return page.render()
