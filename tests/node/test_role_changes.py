"""Changes of a node's role, and the load figures that routers decide them by."""

from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.core.messages import Command, CommandType, QueueLength, SetRole, Subscribe
from baton.core.node import NodeRole
from baton.core.role_change import RoleChange
from baton.engine.step import StepTiming
from baton.node.events import PeerLost, Received
from router.rebalance.history import MAX_RECENT_CHANGES
from tests.support import fakes
from tests.support.fakes import FakeCluster, FakeNode, answer, expected, request

NUMBERS = count(1)


def cluster_of(names, **options):
    return FakeCluster([FakeNode(name, **options) for name in names.split()])


def send(cluster, name, message):
    cluster.dispatcher.send(cluster.dispatcher.nodes[name], message)
    cluster.flush_router()


def set_role(cluster, name, role, grace_s=5.0):
    number, source = next(NUMBERS), cluster.dispatcher.nodes[name].info.role
    change = RoleChange(str(number), name, source, NodeRole(role), "why", number)
    send(cluster, name, SetRole(number, change, grace_s))
    return number


def router_view(cluster, name):
    node = cluster.dispatcher.nodes[name]
    return (
        node.info.role,
        node.status.state,
        [m.state for m in cluster.dispatcher.role_changes.recent()],
    )


def start_role_change(cluster):
    """Tells a decode node, in the middle of an answer, to become a prefill node."""
    sequence = cluster.submit(request(5, 50))
    cluster.settle(until=lambda: sequence.tokens)
    name = sequence.record.attempts[0].decode_node
    number = set_role(cluster, name, "prefill")
    cluster.settle(until=lambda: (name, number) in cluster.answers)
    assert router_view(cluster, name) == ("decode", "draining", ["draining"])
    return sequence, name


@pytest.mark.parametrize(("elapsed_s", "attempts"), [(4, 1), (5, 2)])
def test_a_node_finishes_what_its_grace_allows_and_then_computes_prompts(elapsed_s, attempts):
    cluster = cluster_of("decode-0 decode-1")
    sequence, name = start_role_change(cluster)
    cluster.tick(elapsed_s)
    cluster.settle()
    assert (answer(sequence), len(sequence.record.attempts)) == (
        expected(sequence.request),
        attempts,
    )
    assert router_view(cluster, name) == ("prefill", "ready", ["done"])
    later = cluster.submit(request(9, 3))
    cluster.settle()
    assert (answer(later), later.record.attempts[0].prefill_node) == (expected(later.request), name)
    cluster.assert_idle()


@pytest.mark.parametrize(
    ("command_type", "outcome"),
    [
        (CommandType.UNDRAIN, ("decode", "ready", ["failed"])),
        (CommandType.LEAVE, ("decode", "draining", ["failed"])),
        (CommandType.DRAIN, ("prefill", "draining", ["done"])),
    ],
)
def test_an_operators_command_during_a_role_change_takes_effect(command_type, outcome):
    cluster = cluster_of("decode-0 decode-1")
    sequence, name = start_role_change(cluster)
    send(cluster, name, Command(0, command_type, 5))
    cluster.settle()
    assert (router_view(cluster, name), answer(sequence)) == (outcome, expected(sequence.request))


def test_a_second_change_is_refused_and_a_crash_fails_the_first():
    cluster = cluster_of("decode-0 decode-1")
    sequence, name = start_role_change(cluster)
    number = set_role(cluster, name, "mixed")
    cluster.settle(until=lambda: (name, number) in cluster.answers)
    assert cluster.answers[name, number] == "it is still moving to prefill"
    cluster.kill(name)
    cluster.settle()
    assert [change.state for change in cluster.dispatcher.role_changes.recent()] == ["failed"]
    assert answer(sequence) == expected(sequence.request)


def test_the_only_decode_node_becomes_mixed_without_a_drain():
    cluster = cluster_of("decode-0")
    sequence = cluster.submit(request(5, 50))
    cluster.settle(until=lambda: sequence.tokens)
    number = set_role(cluster, "decode-0", "mixed", grace_s=0)
    cluster.settle(until=lambda: ("decode-0", number) in cluster.answers)
    assert router_view(cluster, "decode-0") == ("mixed", "ready", ["done"])
    cluster.settle()
    assert len(sequence.record.attempts) == 1


def test_the_router_still_knows_what_a_node_caches_after_its_role_changes():
    cluster = cluster_of("decode-0 decode-1 decode-2", shares=True)
    first = cluster.submit(request(30, 2))
    cluster.settle()
    holder = first.record.attempts[0].decode_node
    for name in (holder, min(cluster.nodes.keys() - {holder})):
        set_role(cluster, name, "prefill")
    cluster.settle()
    again = cluster.submit(request(30, 2))
    cluster.settle()
    assert (again.record.attempts[0].prefill_node, again.cached_tokens) == (holder, 28)


def test_the_list_keeps_the_newest_changes():
    cluster = cluster_of("decode-0")
    numbers = [set_role(cluster, "decode-0", "mixed") for _ in range(MAX_RECENT_CHANGES + 3)]
    cluster.settle()
    assert [int(change.nonce) for change in cluster.dispatcher.role_changes.recent()] == numbers[3:]


def test_a_router_learns_through_the_nodes_what_waits_in_the_others():
    cluster = cluster_of("decode-0", seqs=1)
    cluster.handle_events(
        "decode-0", [Received("other", Subscribe()), Received("other", QueueLength(7))]
    )
    send(cluster, "decode-0", Command(0, CommandType.DRAIN))
    cluster.settle()
    cluster.submit(request(5, 2))
    cluster.dispatcher.tick(1)
    cluster.flush_router()
    cluster.settle()
    assert cluster.dispatcher.queued_in_all_routers == 8
    cluster.handle_events("decode-0", [PeerLost("other")])
    cluster.settle()
    assert cluster.dispatcher.queued_in_all_routers == 1


def test_a_nodes_work_includes_gaps_between_steps_and_not_idle_time(monkeypatch):
    monkeypatch.setattr(fakes, "StepTiming", lambda: StepTiming(idle_s=1, busy_s=10))
    cluster = cluster_of("prefill-0 decode-0", budget=6)
    for _ in range(2):
        cluster.submit(request(18, 5))
        cluster.settle()
    prefill, decode = (node.core.status() for node in cluster.nodes.values())
    assert (prefill.steps, prefill.working_s) == (6, 2 * (10 + 11 + 11))
    assert (decode.steps, decode.working_s) == (8, 2 * (10 + 11 + 11 + 11))


@settings(max_examples=20)
@given(st.randoms(use_true_random=True))
def test_role_changes_at_any_moment_change_no_answer_and_leak_no_block(draw):
    cluster, sequences = cluster_of("prefill-0 prefill-1 decode-0 decode-1", shares=True), []
    for _ in range(12):
        sequences.append(cluster.submit(request(draw.randint(1, 30), draw.randint(1, 12))))
        name = draw.choice(["prefill-0", "prefill-1", "decode-0"])
        set_role(cluster, name, draw.choice(list(NodeRole)), draw.choice([0, 5]))
        for _ in range(draw.randrange(60)):
            if moves := cluster.next_events():
                move, argument = draw.choice(moves)
                move(argument)
    cluster.settle()
    assert [answer(sequence) for sequence in sequences] == [
        expected(sequence.request) for sequence in sequences
    ]
    assert not cluster.dispatcher.role_changes.under_way
    cluster.assert_idle()
