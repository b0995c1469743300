"""A node's own Prometheus metrics, from its rank's last pulse."""

from dataclasses import dataclass

from baton.core.node import NodeRole
from baton.core.settings import MetricsStyle
from baton.node.health import HealthState
from baton.telemetry.compat_metrics import ServerStats, add_compat_metrics
from baton.telemetry.metrics import MetricsPage
from baton.telemetry.node_metrics import add_node_metrics, add_node_state


@dataclass(frozen=True)
class NodeMetrics:
    id: str
    role: NodeRole  # that it starts in
    model: str
    style: MetricsStyle

    def render(self, health: HealthState) -> bytes:
        page = MetricsPage()
        report = health.report
        add_node_state(page, self.id, report.info.role if report else self.role, health.state)
        if report:
            add_node_metrics(page, report)
            server = ServerStats(self.model, report.status.running, report.status.waiting, [report])
            add_compat_metrics(page, self.style, server)
        return page.render()
