"""What a router and a node do at each step does not grow with what waits."""

import pytest

from baton.core.messages import Grant, GrantId, RegisterPool, Submit, TokenBatch, TokenOutput
from baton.core.request import FinishReason, Token
from baton.engine.step import StepResult, StepTiming
from baton.node.events import LaunchStep, Received, Send, StepDone, Tick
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


def finish_step(node, actions):
    step = next(action.step for action in actions if isinstance(action, LaunchStep))
    result = [(Token(7),)] * len(step.spans)
    return node.core.handle_events([StepDone(step, StepResult(result), StepTiming()), Tick(1)])


def test_a_prefill_nodes_turn_costs_the_same_however_many_grants_wait():
    def cost(grants):
        node = FakeNode("prefill-0")
        fingerprint = node.info.fingerprint
        mail = [RegisterPool((node.handle,))] + [
            Grant(GrantId("decode-0", 1 + i), "prefill-0", 1, fingerprint, request(3, 2), (0,))
            for i in range(grants)
        ]
        actions = node.core.handle_events([Received("decode-0", message) for message in mail])
        assert node.core.status().waiting == grants - 4
        return lines_run(lambda: (finish_step(node, actions), node.core.status()))

    assert cost(1000) == cost(20)


def test_a_steps_bare_tokens_share_one_message_for_each_router():
    node = FakeNode("mixed-0", budget=16)
    submissions = [("a", 1, 5), ("b", 1, 5), ("a", 2, 1), ("a", 3, 5)]
    actions = node.core.handle_events(
        [Received(router, Submit(n, request(2, most))) for router, n, most in submissions]
    )
    assert [action for action in finish_step(node, actions) if isinstance(action, Send)][:3] == [
        Send("a", TokenBatch((1, 3), (0, 0), (7, 7), (0, 0))),
        Send("b", TokenBatch((1,), (0,), (7,), (0,))),
        Send("a", TokenOutput(2, 0, Token(7), FinishReason.LENGTH)),
    ]
