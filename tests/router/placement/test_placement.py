"""Which nodes a request goes to, by policy and by what they have cached."""

from dataclasses import replace

import pytest

from baton.core.node import PrefillHeadroom
from baton.core.settings import Disaggregate, PlacementPolicy, RouterSettings
from baton.kv_cache.tiers.host import SwapPolicy
from router.placement import nodes
from tests.support.fakes import FakeCluster, FakeNode, answer, expected, request

TWO_AND_TWO = "prefill-0 prefill-1 decode-0 decode-1"


def cluster_of(names=TWO_AND_TWO, blocks=64, **settings):
    nodes = [FakeNode(name, shares=True, host_blocks=64, blocks=blocks) for name in names.split()]
    return FakeCluster(nodes, RouterSettings(**settings))


def ask(cluster, prompt):
    sequence = cluster.submit(request(prompt, 2))
    cluster.settle()
    return nodes_of(sequence)


def nodes_of(sequence):
    assert answer(sequence) == expected(sequence.request)
    [attempt] = sequence.record.attempts
    return attempt.prefill_node, attempt.decode_node


@pytest.mark.parametrize("names", [TWO_AND_TWO, "mixed-0 mixed-1"])
def test_a_prompt_goes_where_its_prefix_is(names):
    cluster, ours, theirs = cluster_of(names), range(20), range(50, 70)
    first, other = ask(cluster, ours), ask(cluster, theirs)
    assert first != other
    assert [ask(cluster, [*start, 9]) for start in (theirs, theirs, ours)] == [other, other, first]


def test_a_prefix_that_all_share_does_not_leave_an_empty_pool_unused():
    cluster = cluster_of("mixed-0 mixed-1", blocks=16)
    nodes = [ask(cluster, [1, 2, 3, 4, *[n] * 36])[1] for n in range(5, 8)]
    assert set(nodes) == {"mixed-0", "mixed-1"}


def test_a_full_nodes_spare_blocks_do_not_count_as_free():
    options = {"shares": True, "blocks": 36, "host_blocks": 64, "policy": SwapPolicy(12)}
    cluster = FakeCluster([FakeNode(name, **options) for name in ("mixed-0", "mixed-1")])
    nodes = [ask(cluster, [1, 2, 3, 4, *[n] * 36])[1] for n in range(5, 15)]
    assert set(nodes) == {"mixed-0", "mixed-1"}


def test_the_host_tier_counts_as_cached():
    cluster = cluster_of("mixed-0 mixed-1", blocks=8)
    first = ask(cluster, range(24))
    for start in (30, 60):
        ask(cluster, range(start, start + 28))
    assert ask(cluster, [1]) != first
    assert ask(cluster, [1]) == first  # so it is the other's turn
    assert ask(cluster, range(24)) == first
    assert cluster.nodes[first[1]].scheduler.stats().host_hit_tokens


@pytest.mark.parametrize("policy", [PlacementPolicy.ROUND_ROBIN, PlacementPolicy.LEAST_LOADED])
def test_the_other_policies_ignore_caches(policy):
    cluster = cluster_of(policy=policy)
    assert ask(cluster, range(20)) != ask(cluster, range(20))


def test_requests_are_held_for_the_busy_node_that_is_computing_their_prefix():
    cluster = cluster_of()
    sequences = [cluster.submit(request([*range(40), n], 2)) for n in range(3)]
    stranger = cluster.submit(request(range(50, 60), 2))
    assert [len(sequence.record.attempts) for sequence in (*sequences, stranger)] == [1, 0, 0, 1]
    cluster.settle()
    assert [nodes_of(sequence)[0] for sequence in (*sequences, stranger)] == ["prefill-0"] * 3 + [
        "prefill-1"
    ]


def test_a_held_request_moves_on_when_its_node_dies():
    cluster = cluster_of()
    _, held = (cluster.submit(request([*range(40), n], 2)) for n in range(2))
    cluster.kill("prefill-0")
    cluster.settle()
    assert nodes_of(held)[0] == "prefill-1"


def test_auto_keeps_a_short_remainder_on_the_decode_node_that_has_the_rest(monkeypatch):
    monkeypatch.setattr(nodes, "LOCAL_TOKENS", 8)
    cluster = cluster_of(disaggregate=Disaggregate.AUTO)
    prefill, decode = ask(cluster, range(20))
    assert prefill
    assert ask(cluster, range(26)) == (None, decode)
    assert ask(cluster, range(40))[0]


@pytest.mark.parametrize(
    ("slack", "stays"),
    [
        (PrefillHeadroom(8, 1000), True),
        (PrefillHeadroom(5, 1000), False),
        (PrefillHeadroom(8, 200), False),
    ],
)
def test_auto_keeps_a_prompt_that_fits_the_decode_nodes_headroom(slack, stays):
    cluster = cluster_of("prefill-0 decode-0", disaggregate=Disaggregate.AUTO)
    ask(cluster, range(20))
    status = cluster.nodes["decode-0"].core.status()
    cluster.dispatcher.receive("decode-0", replace(status, prefill_headroom=slack))
    assert (ask(cluster, range(26))[0] is None) == stays
