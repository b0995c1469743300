"""A node's health probes and its state metric follow its rank's heartbeats."""

import pytest
from starlette.testclient import TestClient

from baton.core.node import NodeState
from baton.node import health, probes
from baton.node.metrics import NodeMetrics


@pytest.mark.parametrize(
    ("state", "silence_s", "name", "ready", "healthy"),
    [
        (None, -1, "starting", 503, 503),
        (NodeState.ISOLATED, 60, "isolated", 200, 200),
        (NodeState.DRAINING, 60, "draining", 503, 200),
        (NodeState.STALLED, 60, "stalled", 200, 503),
        (NodeState.READY, -1, "frozen", 200, 503),
    ],
)
def test_a_nodes_probes_follow_its_rank(monkeypatch, state, silence_s, name, ready, healthy):
    monkeypatch.setattr(health, "NODE_SILENCE_S", silence_s)
    health_state = health.HealthState()
    health_state.update(state)
    client = TestClient(probes.create_app(health_state, NodeMetrics("d", "decode", "m", "vllm")))
    assert client.get("/ping").json() == {"state": name}
    assert [client.get(path).status_code for path in ("/ready", "/health")] == [ready, healthy]
    assert f'state{{node="d",role="decode",state="{name}"}} 1' in client.get("/metrics").text
