"""In each state of its lifecycle, what a node reports and which work it takes."""

import pytest

from baton.core.desired_state import DesiredState, WeightsInfo
from baton.core.liveness import STALL_AFTER_S
from baton.core.messages import (
    Accepted,
    Command,
    CommandType,
    Grant,
    GrantDrained,
    GrantId,
    Refused,
    RegisterPool,
    SetRole,
    Submit,
)
from baton.core.node import NodeRole
from baton.core.role_change import RoleChange
from baton.node.events import Received, Send, Tick
from baton.node.lifecycle import DRAIN_TRANSITIONS, Drain, Trigger
from baton.node.state_machine import StateMachine
from tests.support.fakes import FakeNode, request

DRAIN = Command(1, CommandType.DRAIN, 5)
UNDRAIN = Command(2, CommandType.UNDRAIN)
LEAVE = Command(3, CommandType.LEAVE, 5)
SET_ROLE = SetRole(4, RoleChange("", "mixed-0", NodeRole.MIXED, NodeRole.PREFILL, "", 0), 5)
PAUSE = DesiredState(1, paused=True, grace_s=5)


@pytest.mark.parametrize(
    ("history", "state", "grant_refusal"),
    [
        ([], "ready", None),
        ([DRAIN], "draining", "the node is draining"),
        ([DRAIN, UNDRAIN], "ready", None),
        ([LEAVE, UNDRAIN], "draining", "the node is draining"),
        ([SET_ROLE], "draining", "the node is draining"),
        ([SET_ROLE, DRAIN, UNDRAIN], "ready", None),
        ([Submit(2, request(3, 9), isolate=True)], "isolated", "the node is isolated"),
        ([PAUSE], "paused", None),
        ([PAUSE, Tick(5)], "paused", "the node is paused"),
        ([PAUSE, DRAIN], "draining", "the node is draining"),
        ([DesiredState(1, weights_asleep=True)], "asleep", "the node is paused"),
        ([DesiredState(1, weights=WeightsInfo("new"))], "stale", "the node is paused"),
        ([Tick(2 * STALL_AFTER_S)], "stalled", None),
    ],
)
def test_a_busy_node_takes_the_work_that_its_state_allows(history, state, grant_refusal):
    node = FakeNode("mixed-0")

    def apply(*items):
        events = [item if isinstance(item, Tick) else Received("peer", item) for item in items]
        return [each.message for each in node.core.handle_events(events) if isinstance(each, Send)]

    apply(RegisterPool((node.handle,)), Submit(1, request(3, 9)))
    apply(*history)
    assert node.core.status().state == state
    assert apply(Submit(9, request(3, 9))) == [Accepted(9) if state == "ready" else Refused(9)]
    grant = Grant(
        GrantId("decode", 1), "mixed-0", 1, node.info.fingerprint, request(3, 2), (0,), (0,)
    )
    assert apply(grant) == ([GrantDrained(grant.id, grant_refusal)] if grant_refusal else [])


def test_a_transition_that_is_not_in_the_table_is_an_error():
    machine = StateMachine(DRAIN_TRANSITIONS, Drain.LEAVING)
    with pytest.raises(RuntimeError, match=r"UNDRAIN is not allowed in state Drain\.LEAVING"):
        machine.fire(Trigger.UNDRAIN)
