"""Which grants a prefill node starts, and when it may answer one."""

from dataclasses import replace

import pytest

from baton.core.kv_transfer import TransferDone
from baton.core.messages import Commit, Grant, GrantDrained, GrantId, RegisterPool, Revoke
from baton.core.request import Token
from baton.engine.step import StepResult, StepTiming
from baton.node.events import LaunchStep, Received, Send, StepDone
from tests.support.fakes import LAYOUT, FakeNode, layout_of, request


@pytest.fixture
def node():
    node = FakeNode("prefill-0")
    receive(node, RegisterPool((node.handle,)))
    return node


@pytest.fixture
def grant(node):
    return Grant(
        GrantId("decode", 5), "prefill-0", 1, node.info.fingerprint, request(5, 2), (3, 9), (0,)
    )


def receive(node, *messages):
    return node.core.handle_events([Received("peer", message) for message in messages])


def test_a_repeated_grant_starts_once(node, grant):
    [launch] = receive(node, grant, grant)
    assert isinstance(launch, LaunchStep)
    assert [transfer.targets for transfer in launch.transfers] == [(3, 9)]


def test_a_grant_whose_revoke_came_first_never_starts(node, grant):
    receive(node, Revoke(grant.id))
    assert receive(node, grant) == [Send("peer", GrantDrained(grant.id, "the grant came too late"))]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"prefill_incarnation": "earlier"}, "another incarnation"),
        ({"pool_epoch": 2}, "epoch 2"),
        ({"blocks": (3,)}, "1 blocks were granted for 5 tokens"),
        ({"first_blocks": ()}, "blocks from [] on"),
        ({"first_blocks": (2,), "blocks": ()}, "blocks from [2] on were granted for 5 tokens"),
        ({"blocks": (3, 16)}, "block 16 is outside"),
        ({"request": request(64, 1)}, "growing to 65, do not fit"),
        ({"request": request([1, 2, 3, 4, 100], 1)}, "token id 100 is outside"),
        ({"request": request(5, 1, top_logprobs=101)}, "larger than the vocabulary"),
    ],
)
def test_a_stale_or_malformed_grant_is_refused(node, grant, change, reason):
    [(_, drained)] = receive(node, replace(grant, **change))
    assert reason in drained.reason


@pytest.mark.parametrize("spec", [LAYOUT.pool_spec(2**32 - 2), layout_of(None, None).pool_spec(16)])
def test_a_grant_into_a_pool_of_another_layout_is_refused(grant, spec):
    node = FakeNode("prefill-0")
    [(_, drained)] = receive(node, RegisterPool((replace(node.handle, spec=spec),)), grant)
    assert "does not have the fingerprint's layout" in drained.reason


def test_a_grant_with_another_fingerprint_is_refused(node, grant):
    other = replace(grant.fingerprint, layout=replace(LAYOUT, block_size=8))
    [(_, drained)] = receive(node, replace(grant, fingerprint=other))
    assert drained.reason == "fingerprints differ in block_size: 4 here, 8 there"


@pytest.mark.parametrize(
    ("order", "answers"),
    [
        ("step writes", [None, Commit]),
        ("writes step", [None, Commit]),
        ("revoke step writes", [None, None, GrantDrained]),
        ("step revoke writes", [None, None, GrantDrained]),
        ("writes revoke step", [None, GrantDrained, None]),
    ],
)
def test_a_grant_is_answered_once_and_only_after_its_writes(node, grant, order, answers):
    [launch] = receive(node, grant)
    events = {
        "step": StepDone(launch.step, StepResult([(Token(7),)]), StepTiming()),
        "writes": TransferDone(launch.transfers[0].number, "mapped"),
        "revoke": Received("peer", Revoke(grant.id)),
    }
    sent = [node.core.handle_events([events[name]]) for name in order.split()]
    expected = [[answer] if answer else [] for answer in answers]
    assert [[type(send.message) for send in actions] for actions in sent] == expected
    assert not node.core.status().blocks.held
