"""The dispatcher's work at each tick does not grow with the requests that wait for blocks."""

import pytest

from tests.support.fakes import FakeCluster, FakeNode, answer, expected, request
from tests.support.work import lines_run


def cluster_without(blocks, quarantined):
    """One node of 16 blocks, some of which are taken."""
    cluster = FakeCluster([FakeNode("mixed-0", blocks=16)])
    pool = cluster.nodes["mixed-0"].pool
    taken = pool.allocate(blocks)
    if quarantined:
        pool.quarantine(taken)
        pool.release(taken)
    cluster.tick()
    cluster.settle()
    return cluster, taken


@pytest.mark.parametrize("quarantined", [False, True])
def test_a_routers_tick_and_flush_cost_the_same_however_many_wait(quarantined):
    def cost(queued):
        cluster, _ = cluster_without(8, quarantined)
        for _ in range(queued):
            cluster.submit(request(40, 4))
        assert cluster.dispatcher.queued == queued
        return lines_run(lambda: (cluster.dispatcher.tick(1), cluster.dispatcher.flush()))

    assert cost(1000) == cost(2)


def test_requests_that_wait_on_a_quarantine_are_passed_and_then_served_in_order():
    cluster, blocks = cluster_without(8, quarantined=True)
    first, second, small = (cluster.submit(request(size, 4)) for size in (40, 41, 5))
    cluster.settle()
    assert (answer(first), answer(second), answer(small)) == ([], [], expected(small.request))
    cluster.nodes["mixed-0"].pool.end_quarantine(blocks)
    cluster.tick()
    cluster.settle(until=lambda: first.tokens or second.tokens)
    assert not second.tokens
    cluster.settle()
    assert (answer(first), answer(second)) == (expected(first.request), expected(second.request))
