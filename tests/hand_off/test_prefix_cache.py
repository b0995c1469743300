"""What each side of the hand-off computes and sends when it has seen a prefix before."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.core.hashes import BlockHashes
from baton.core.kv import Fingerprint
from baton.core.messages import Command, Verb
from baton.core.request import Media
from baton.node.events import Received
from tests.support.fakes import BLOCK, LAYOUT, FakeCluster, FakeNode, answer, expected, request


def cluster_of(names="prefill-0 decode-0", **options):
    return FakeCluster([FakeNode(name, **{"shares": True} | options) for name in names.split()])


def ask(cluster, wanted):
    job = cluster.submit(wanted)
    cluster.settle()
    assert answer(job) == expected(wanted)
    cluster.assert_idle()
    return job


def sent(job):
    return job.record.attempts[-1].transfer.sent_tokens


@pytest.mark.parametrize(("prompt", "cached"), [(3, 0), (4, 0), (5, 4), (20, 16), (22, 20)])
def test_a_repeated_prompt_costs_its_last_block_and_a_transfer_is_no_hit(prompt, cached):
    cluster = cluster_of()
    first, second = (ask(cluster, request(prompt, 3)) for _ in range(2))
    assert (first.cached_tokens, sent(first)) == (0, prompt)
    assert (second.cached_tokens, sent(second)) == (cached, prompt - cached)
    assert cluster.nodes["prefill-0"].scheduler.computed_tokens == 2 * prompt - cached


def test_the_next_turn_finds_the_answer_on_the_decode_node():
    cluster = cluster_of()
    first = ask(cluster, request(10, 11))
    second = ask(cluster, request([*first.request.token_ids, *answer(first), 1, 2], 2))
    assert (second.cached_tokens, sent(second)) == (8, 3)


@pytest.mark.parametrize("names", ["prefill-0 decode-0", "mixed-0"])
@pytest.mark.parametrize("budget", [6, 100])
def test_requests_that_arrive_together_compute_their_prefix_once(names, budget):
    cluster = cluster_of(names, blocks=32, budget=budget)
    jobs = [cluster.submit(request([*range(12), 20 + n], 1)) for n in range(3)]
    cluster.settle()
    assert [answer(job) for job in jobs] == [expected(job.request) for job in jobs]
    assert sum(node.scheduler.computed_tokens for node in cluster.nodes.values()) == 12 + 3


def test_a_salt_keeps_tenants_apart():
    cluster = cluster_of()
    jobs = [ask(cluster, replace(request(9, 1), cache_salt=salt)) for salt in ("a", "b", "", "a")]
    assert [(job.cached_tokens, sent(job)) for job in jobs] == [(0, 9)] * 3 + [(8, 1)]


def test_a_picture_changes_the_blocks_from_the_first_that_it_touches():
    def hashes(digest):
        pictured = replace(request(16, 1), media=(Media(digest * 32, 7, 10),))
        return BlockHashes(Fingerprint("", LAYOUT), pictured).of(pictured.token_ids, range(4))

    assert [a == b for a, b in zip(hashes(b"a"), hashes(b"b"), strict=True)] == [True] + [False] * 3


def test_eviction_takes_the_tail_of_the_least_recently_used():
    cluster = cluster_of("mixed-0", blocks=9)
    old, used = request(range(30, 43), 1), request(13, 1)
    for wanted in (used, old, used, request(range(50, 63), 1)):
        ask(cluster, wanted)
    assert [ask(cluster, each).cached_tokens for each in (used, old)] == [12, 8]


@pytest.mark.parametrize("names", ["prefill-0 decode-0", "mixed-0"])
def test_evicted_blocks_come_back_from_the_host_tier_until_a_reset(names):
    cluster = cluster_of(names, blocks=8, host_blocks=20)
    first, crowd = request(21, 2), request(range(40, 70), 2)
    assert [ask(cluster, each).cached_tokens for each in (first, crowd, first)] == [0, 0, 20]
    assert sum(node.scheduler.cache.host_hit_tokens for node in cluster.nodes.values()) == 20
    for name in cluster.nodes:
        cluster.turn(name, [Received("router", Command(1, Verb.RESET_CACHE))])
    assert [ask(cluster, each).cached_tokens for each in (crowd, first)] == [0, 0]


def test_the_host_tier_drops_a_chats_last_turn_before_its_first():
    cluster = cluster_of("mixed-0", blocks=5, host_blocks=10)
    first, second = request(9, 1), request(17, 1)
    crowds = [request(range(start, start + 17), 1) for start in (20, 40, 60, 80)]
    for each in (first, crowds[0], second, *crowds[1:]):
        ask(cluster, each)
    assert ask(cluster, second).cached_tokens == 8


@pytest.mark.parametrize("shares", [True, False])
def test_a_preempted_sequence_is_swapped_and_not_computed_again(shares):
    cluster = cluster_of("mixed-0", blocks=10, host_blocks=20, shares=shares)
    jobs = [cluster.submit(request(range(n, n + 8), 30)) for n in (0, 20)]
    cluster.settle()
    assert [answer(job) for job in jobs] == [expected(job.request) for job in jobs]
    scheduler = cluster.nodes["mixed-0"].scheduler
    assert scheduler.preemptions
    assert scheduler.computed_tokens < 2 * (8 + 29) + scheduler.preemptions * BLOCK


@settings(max_examples=60)
@given(
    names=st.sampled_from(["prefill-0 decode-0", "mixed-0"]),
    host_blocks=st.sampled_from([1, 5, 30]),
    traffic=st.lists(st.tuples(*[st.integers(0, 999)] * 3), min_size=20, max_size=40),
)
def test_both_tiers_conserve_their_blocks_under_any_traffic(names, host_blocks, traffic):
    cluster, jobs = cluster_of(names, blocks=10, host_blocks=host_blocks), []
    for shape, moves, luck in traffic:
        jobs.append(cluster.submit(request(range(shape % 5, 5 + shape % 21), 1 + luck % 15)))
        for turn in range(moves % 25):
            if possible := cluster.moves():
                move, argument = possible[(luck + turn) % len(possible)]
                move(argument)
            for node in cluster.nodes.values():
                for pool in (node.scheduler.cache.pool, node.scheduler.cache.host):
                    counts, held = pool.counts(), set(filter(pool.is_held, range(pool.total)))
                    assert counts.held + counts.quarantined == len(held)
                    assert counts.cached == len(set(pool.named.values()) - held)
        if luck % 4 == 0:
            cluster.dispatcher.withdraw(jobs.pop(-1 - luck % len(jobs)))
            cluster.flush_router()
    cluster.settle()
    assert [answer(job) for job in jobs] == [expected(job.request) for job in jobs]
    cluster.assert_idle()
