"""A node's own Prometheus metrics, from its rank's last pulse."""

from dataclasses import dataclass

from baton.core.node import NodeRole
from baton.core.settings import MetricsStyle
from baton.node.vitals import Vitals
from baton.telemetry.metrics import Page
from baton.telemetry.node_metrics import add_report, add_state
from baton.telemetry.styles import Server, add_style


@dataclass(frozen=True)
class NodeMetrics:
    id: str
    role: NodeRole
    model: str
    style: MetricsStyle

    def render(self, vitals: Vitals) -> bytes:
        page = Page()
        add_state(page, self.id, self.role, vitals.state)
        if report := vitals.report:
            add_report(page, report)
            server = Server(self.model, report.status.running, report.status.waiting, [report])
            add_style(page, self.style, server)
        return page.render()
