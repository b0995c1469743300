"""What each side of the hand-off computes and sends when it has seen a prefix before."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.core.messages import Command, CommandType
from baton.kv_cache.tiers.host import SwapPolicy
from baton.node.events import Received
from tests.support.fakes import BLOCK, FakeCluster, FakeNode, answer, expected, request


def cluster_of(names="prefill-0 decode-0", **options):
    return FakeCluster([FakeNode(name, **{"shares": True} | options) for name in names.split()])


def run(cluster, wanted):
    sequence = cluster.submit(wanted)
    cluster.settle()
    assert answer(sequence) == expected(wanted)
    cluster.assert_idle()
    return sequence


def sent_tokens(sequence):
    return sequence.record.attempts[-1].transfer.sent_tokens


@pytest.mark.parametrize(("prompt", "cached"), [(3, 0), (4, 0), (5, 4), (20, 16), (22, 20)])
def test_a_repeated_prompt_costs_its_last_block_and_a_transfer_is_no_hit(prompt, cached):
    cluster = cluster_of()
    first, second = (run(cluster, request(prompt, 3)) for _ in range(2))
    assert (first.cached_tokens, sent_tokens(first)) == (0, prompt)
    assert (second.cached_tokens, sent_tokens(second)) == (cached, prompt - cached)
    assert cluster.nodes["prefill-0"].scheduler.stats().computed_tokens == 2 * prompt - cached


def test_the_next_turn_finds_the_answer_on_the_decode_node():
    cluster = cluster_of()
    first = run(cluster, request(10, 11))
    second = run(cluster, request([*first.request.token_ids, *answer(first), 1, 2], 2))
    assert (second.cached_tokens, sent_tokens(second)) == (20, 3)
    assert (second.hits.device, second.hits.peer) == (8, 12)


@pytest.mark.parametrize("names", ["prefill-0 decode-0", "mixed-0"])
@pytest.mark.parametrize("budget", [6, 100])
def test_requests_that_arrive_together_compute_their_prefix_once(names, budget):
    cluster = cluster_of(names, blocks=32, budget=budget)
    sequences = [cluster.submit(request([*range(12), 20 + n], 1)) for n in range(3)]
    cluster.settle()
    assert [answer(sequence) for sequence in sequences] == [
        expected(sequence.request) for sequence in sequences
    ]
    assert sum(node.scheduler.stats().computed_tokens for node in cluster.nodes.values()) == 12 + 3


def test_a_salt_keeps_tenants_apart():
    cluster = cluster_of()
    sequences = [
        run(cluster, replace(request(9, 1), cache_salt=salt)) for salt in ("a", "b", "", "a")
    ]
    assert [(sequence.cached_tokens, sent_tokens(sequence)) for sequence in sequences] == [
        (0, 9)
    ] * 3 + [(8, 1)]


def test_eviction_takes_the_tail_of_the_least_recently_used():
    cluster = cluster_of("mixed-0", blocks=9)
    old, used = request(range(30, 43), 1), request(13, 1)
    for wanted in (used, old, used, request(range(50, 63), 1)):
        run(cluster, wanted)
    assert [run(cluster, each).cached_tokens for each in (used, old)] == [12, 8]


@pytest.mark.parametrize("names", ["prefill-0 decode-0", "mixed-0"])
def test_evicted_blocks_come_back_from_the_host_tier_until_a_reset(names):
    cluster = cluster_of(names, blocks=8, host_blocks=20)
    first, crowd = request(21, 2), request(range(40, 70), 2)
    assert [run(cluster, each).cached_tokens for each in (first, crowd, first)] == [0, 0, 20]
    assert sum(node.scheduler.stats().host_hit_tokens for node in cluster.nodes.values()) == 20
    for name in cluster.nodes:
        cluster.handle_events(name, [Received("router", Command(1, CommandType.RESET_CACHE))])
    assert [run(cluster, each).cached_tokens for each in (crowd, first)] == [0, 0]


def test_the_host_tier_drops_a_chats_last_turn_before_its_first():
    cluster = cluster_of("mixed-0", blocks=5, host_blocks=10)
    first, second = request(9, 1), request(17, 1)
    crowds = [request(range(start, start + 17), 1) for start in (20, 40, 60, 80)]
    for each in (first, crowds[0], second, *crowds[1:]):
        run(cluster, each)
    assert run(cluster, second).cached_tokens == 8


@pytest.mark.parametrize("shares", [True, False])
def test_a_preempted_sequence_is_swapped_and_not_computed_again(shares):
    cluster = cluster_of("mixed-0", blocks=10, host_blocks=20, shares=shares)
    sequences = [cluster.submit(request(range(n, n + 8), 30)) for n in (0, 20)]
    cluster.settle()
    assert [answer(sequence) for sequence in sequences] == [
        expected(sequence.request) for sequence in sequences
    ]
    scheduler = cluster.nodes["mixed-0"].scheduler
    assert scheduler.stats().preemptions
    assert scheduler.stats().computed_tokens < 2 * (8 + 29) + scheduler.stats().preemptions * BLOCK


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize(("shortest", "is_loaded"), [(16, True), (30, False)])
def test_a_sequence_too_short_to_pay_for_its_swap_is_computed_again(shares, shortest, is_loaded):
    policy = SwapPolicy(min_tokens=shortest)
    cluster = cluster_of("mixed-0", blocks=10, host_blocks=20, shares=shares, policy=policy)
    sequences = [cluster.submit(request(range(n, n + 8), 30)) for n in (0, 20)]
    cluster.settle()  # the second is preempted when each has filled half of the pool
    assert [answer(sequence) for sequence in sequences] == [
        expected(sequence.request) for sequence in sequences
    ]
    scheduler = cluster.nodes["mixed-0"].scheduler
    assert scheduler.stats().preemptions
    assert bool(scheduler.stats().host_hit_tokens) == is_loaded
    assert bool(cluster.nodes["mixed-0"].host_tier.hashes) == (shares or is_loaded)


def swaps_awaited(cluster, wanted):
    """Returns the swaps that the request's steps wait for, if swaps finish before steps do."""
    node, sequence, awaited = cluster.nodes["mixed-0"], cluster.submit(wanted), []
    while moves := cluster.next_events():
        move, argument = next((m for m in moves if m[0] == cluster.swap), moves[0])
        if move == cluster.compute:
            awaited += node.launched[0][2]
        move(argument)
    assert answer(sequence) == expected(wanted)
    return awaited


@pytest.mark.parametrize(("spare", "waits"), [(0, True), (6, False)])
def test_with_spare_blocks_no_step_in_a_full_pool_waits_for_a_save(spare, waits):
    cluster = cluster_of("mixed-0", blocks=24, host_blocks=64, policy=SwapPolicy(spare))
    first, *others = (request(range(start, start + 21), 1) for start in range(0, 80, 10))
    for each in (first, *others):
        run(cluster, each)
    growing, loading = swaps_awaited(cluster, request(3, 40)), swaps_awaited(cluster, first)
    assert sum(len(swap.loads) for swap in loading) >= 5
    assert [any(swap.saves for swap in each) for each in (growing, loading)] == [waits, waits]


def test_saving_ahead_leaves_most_of_a_busy_pools_cache():
    cluster = cluster_of("mixed-0", blocks=100, host_blocks=400, policy=SwapPolicy(80))
    run(cluster, request(9 * BLOCK, 1))
    node = cluster.nodes["mixed-0"]
    node.pool.allocate(91)  # as long answers would
    cluster.tick()
    assert (len(node.swaps), node.scheduler.stats().free_capacity.blocks) == (1, 6)
    cluster.settle()
    assert (node.pool.free, node.pool.counts().cached) == (3, 6)


@pytest.mark.parametrize("names", ["prefill-0 decode-0", "mixed-0"])
def test_a_prompt_that_needs_the_whole_pool_starts_once_a_save_ends(names):
    cluster = cluster_of(names, blocks=12, host_blocks=40, policy=SwapPolicy(4))
    cluster.submit(request(42, 1))
    cluster.settle(until=lambda: any(node.swaps for node in cluster.nodes.values()))
    run(cluster, request(range(50, 97), 1))


def test_an_answer_that_a_hand_off_evicts_is_saved_first_and_read_from_the_host_tier():
    cluster = cluster_of(blocks=12, host_blocks=64)
    first = run(cluster, request(10, 15))
    evicting = cluster.submit(request(range(50, 95), 1))
    while moves := [each for each in cluster.next_events() if each[0] != cluster.swap]:
        moves[0][0](moves[0][1])
    assert not cluster.nodes["decode-0"].allowed
    cluster.settle()
    assert answer(evicting) == expected(evicting.request)
    second = run(cluster, request([*first.request.token_ids, *answer(first), 1, 2], 2))
    assert (second.hits.total, second.hits.peer) == (24, 16)


@pytest.mark.model  # for its length
@settings(max_examples=80)
@given(
    names=st.sampled_from(["prefill-0 decode-0", "mixed-0"]),
    host_blocks=st.sampled_from([1, 5, 30]),
    policy=st.builds(SwapPolicy, st.sampled_from([0, 3]), st.sampled_from([0, 20])),
    traffic=st.lists(st.tuples(*[st.integers(0, 999)] * 3), min_size=20, max_size=40),
)
def test_both_tiers_conserve_their_blocks_under_any_traffic(names, host_blocks, policy, traffic):
    cluster, sequences = cluster_of(names, blocks=10, host_blocks=host_blocks, policy=policy), []
    for shape, moves, pick in traffic:
        sequences.append(cluster.submit(request(range(shape % 5, 5 + shape % 21), 1 + pick % 15)))
        for turn in range(moves % 25):
            if possible := cluster.next_events():
                move, argument = possible[(pick + turn) % len(possible)]
                move(argument)
            for node in cluster.nodes.values():
                for pool in (node.pool, node.host_tier.slots):
                    counts, held = pool.counts(), set(filter(pool.is_held, range(pool.total)))
                    assert counts.held + counts.quarantined == len(held)
                    assert counts.cached == len(set(pool.by_hash.values()) - held)
        if pick % 4 == 0:
            cluster.dispatcher.withdraw(sequences.pop(-1 - pick % len(sequences)))
            cluster.flush_router()
    cluster.settle()
    assert [answer(sequence) for sequence in sequences] == [
        expected(sequence.request) for sequence in sequences
    ]
    cluster.assert_idle()
