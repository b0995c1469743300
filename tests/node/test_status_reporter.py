"""When a node sends its status to its routers."""

import pytest

from baton.core.messages import Abort, Command, CommandType, KVEvents, Submit, Subscribe
from baton.core.node import NodeStatus
from baton.core.request import Token
from baton.engine.step import StepResult, StepTiming
from baton.node.events import LaunchStep, Received, Send, StepDone, Tick
from baton.node.status_reporter import REPORT_INTERVAL_S
from tests.support.fakes import FakeCluster, FakeNode, request


class DecodingNode:
    """A node with one long answer under way for router "a". Router "b" only listens."""

    def __init__(self):
        self.core = FakeNode("mixed-0", shares=True, blocks=64).core
        self.steps = []
        self.turn(Received("a", Subscribe()), Received("b", Subscribe()))
        self.turn(Received("a", Submit(1, request(2, 200))))

    def turn(self, *events):
        """Returns the reports that router "b" gets."""
        actions = self.core.handle_events(events)
        self.steps += [action.step for action in actions if isinstance(action, LaunchStep)]
        sent = [each.message for each in actions if isinstance(each, Send) and each.peer == "b"]
        return [message for message in sent if isinstance(message, NodeStatus | KVEvents)]

    def step(self, busy_s=0.0):
        step = self.steps.pop(0)
        result = StepResult([(Token(7),)] * len(step.spans))
        return self.turn(StepDone(step, result, StepTiming(0.0, busy_s)))


def test_decode_steps_are_reported_by_their_time_with_all_the_blocks_that_they_filled():
    node = DecodingNode()
    reports = [node.step(REPORT_INTERVAL_S / 19.5) for _ in range(40)]
    assert [index for index, report in enumerate(reports) if report] == [19, 39]
    assert reports[39][0] == node.core.status()
    assert len(reports[39][1].added) == 20 // node.core.info.fingerprint.layout.block_size


@pytest.mark.parametrize(
    "event",
    [
        Tick(1.0),
        Received("a", Command(1, CommandType.PING)),
        Received("a", Command(1, CommandType.DRAIN, 60.0)),
        Received("a", Submit(2, request(2, 2))),
        Received("a", Submit(2, request(254, 1))),  # it is refused, and nothing changes
        Received("a", Abort(1)),
    ],
)
def test_every_router_gets_the_current_status_at_once(event):
    node = DecodingNode()
    assert not any(node.step() for _ in range(10))
    assert node.turn(event)[0] == node.core.status()


def test_blocks_that_a_step_in_flight_frees_are_reported_at_once():
    node = DecodingNode()
    node.turn(Received("a", Submit(2, request(2, 200))))
    for _ in range(10):
        node.step()
    [before, *_] = node.turn(Received("a", Abort(1)))
    [after] = [report for _ in range(2) for report in node.step() if isinstance(report, NodeStatus)]
    assert after.free_capacity.blocks > before.free_capacity.blocks


def test_a_cluster_at_rest_has_reported_everything():
    cluster = FakeCluster([FakeNode("prefill-0"), FakeNode("decode-0")])
    cluster.submit(request(11, 9))
    cluster.settle()
    for name, node in cluster.nodes.items():
        assert cluster.dispatcher.nodes[name].status == node.core.status()
