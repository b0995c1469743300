"""What a node tells its routers about the speed of its steps and loads."""

import pytest

from baton.core.messages import Submit, Subscribe
from baton.core.rates import STORE, Rates
from baton.engine.step import StepTiming
from baton.node.events import LaunchStep, Received, Send, StepDone, Tick
from baton.node.internal_events import LoadTimed
from baton.node.rate_meter import FORGET_AFTER_S, RECENT_LOADS
from tests.support.fakes import FakeNode, request


@pytest.fixture
def node():
    node = FakeNode("mixed-0", blocks=1024, budget=256)
    node.core.handle_events([Received("router", Subscribe())])
    return node


def reports(node, *events):
    sent = [each.message for each in node.core.handle_events(events) if isinstance(each, Send)]
    return [message for message in sent if isinstance(message, Rates)]


def true_time_s(start, end):
    return sum(1e-4 + 1e-7 * (position + 1) for position in range(start, end))


def test_the_times_of_chunks_predict_a_longer_prompt(node):
    actions = node.core.handle_events([Received("router", Submit(1, request([1] * 1024, 1)))])
    while actions:
        if isinstance(action := actions.pop(0), LaunchStep):
            [span] = action.step.spans
            timing = StepTiming(0, true_time_s(span.start, span.start + span.size))
            done = StepDone(action.step, node.runner.run(action.step), timing)
            actions += node.core.handle_events([done])
    [rates] = reports(node, Tick(1))
    assert rates.compute_s(2000, 9000) == pytest.approx(true_time_s(2000, 9000))
    assert not reports(node, Tick(1))
    assert reports(node, Received("another router", Subscribe())) == [rates]


def test_a_source_counts_as_slow_when_all_its_recent_loads_were_and_is_then_forgotten(node):
    fast, slow = LoadTimed(STORE, 1000, 0.5), LoadTimed(STORE, 1000, 4.0)
    [rates] = reports(node, fast, *[slow] * (RECENT_LOADS - 1), Tick(1))
    assert (rates.load_s(STORE, 2000), rates.load_s("a peer", 2000)) == (1.0, 0.0)
    [rates] = reports(node, slow, Tick(1))
    assert rates.load_s(STORE, 2000) == 8.0
    assert reports(node, Tick(FORGET_AFTER_S)) == [Rates()]
