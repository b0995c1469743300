"""A sleep or a weight update comes at each step of a peer read, and of a move."""

from itertools import count

import pytest

from baton.core.messages import Command, CommandType
from baton.core.weight_updates import LoadWeights
from tests.node.test_reconciler import (
    ASLEEP,
    AWAKE,
    NEW,
    assert_versions_are_true,
    converge,
    send,
)
from tests.support.fakes import LAYOUT, STATE_LAYOUTS, FakeCluster, FakeNode, answer, request


def start_read(cluster):
    """A prefill node has to read the last answer from a decode node."""
    first = cluster.submit(request(9, 24))
    cluster.settle()
    return cluster.submit(request([*first.request.token_ids, *answer(first), *[7] * 12], 3))


def start_move(cluster):
    sequence = cluster.submit(request(25, 12))
    cluster.settle(until=lambda: len(sequence.tokens) > 3)
    send(cluster, Command(0, CommandType.DRAIN), [sequence.record.attempts[0].decode_node])
    return sequence


def sleep_and_wake(cluster):
    converge(cluster, **ASLEEP)
    converge(cluster, **AWAKE)


def update_weights(cluster):
    converge(cluster, weights=NEW)
    send(cluster, LoadWeights(0, NEW))


@pytest.mark.parametrize("layout", [LAYOUT, STATE_LAYOUTS["states-and-full"]], ids=["kv", "states"])
@pytest.mark.parametrize("start", [start_read, start_move])
@pytest.mark.parametrize("change", [sleep_and_wake, update_weights])
def test_no_kv_crosses_the_change_and_no_block_leaks(layout, start, change):
    changes_in_a_write = 0
    for num_events in count():
        names, options = ("prefill-0", "decode-0", "decode-1"), {"blocks": 60, "layout": layout}
        cluster = FakeCluster([FakeNode(name, shares=True, **options) for name in names])
        sequence, events = start(cluster), count()
        cluster.settle(until=lambda events=events, last=num_events: next(events) == last)
        if any(node.core.status().peer_hit_tokens for node in cluster.nodes.values()):
            break
        assert not sequence.finish_reason, "it read nothing"
        changes_in_a_write += any(node.reads for node in cluster.nodes.values())
        change(cluster)
        cluster.settle()
        assert_versions_are_true(sequence)
        cluster.assert_idle()
    assert changes_in_a_write
