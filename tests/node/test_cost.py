"""A node's work at each step does not grow with its queue, nor its messages with its batch."""

from baton.core.messages import Grant, GrantId, RegisterPool, Submit, TokenBatch, TokenOutput
from baton.core.request import FinishReason, Token
from baton.engine.step import StepResult, StepTiming
from baton.node.events import LaunchStep, Received, Send, StepDone, Tick
from tests.support.fakes import FakeNode, request
from tests.support.work import lines_run


def finish_step(node, actions):
    step = next(action.step for action in actions if isinstance(action, LaunchStep))
    result = [(Token(7),)] * len(step.spans)
    return node.core.handle_events([StepDone(step, StepResult(result), StepTiming()), Tick(1)])


def test_a_prefill_nodes_step_costs_the_same_however_many_grants_wait():
    def cost(grants):
        node = FakeNode("prefill-0")
        fingerprint = node.info.fingerprint
        messages = [RegisterPool((node.handle,))] + [
            Grant(
                GrantId("decode-0", 1 + i), "prefill-0", 1, fingerprint, request(3, 2), (0,), (0,)
            )
            for i in range(grants)
        ]
        actions = node.core.handle_events([Received("decode-0", message) for message in messages])
        assert node.core.status().waiting == grants - 4
        return lines_run(lambda: (finish_step(node, actions), node.core.status()))

    assert cost(1000) == cost(20)


def test_a_steps_plain_tokens_share_one_message_for_each_router():
    node = FakeNode("mixed-0", budget=16)
    submissions = [("a", 1, 5), ("b", 1, 5), ("a", 2, 1), ("a", 3, 5)]
    actions = node.core.handle_events(
        [
            Received(router, Submit(n, request(2, max_tokens)))
            for router, n, max_tokens in submissions
        ]
    )
    assert [action for action in finish_step(node, actions) if isinstance(action, Send)][:3] == [
        Send("a", TokenBatch((1, 3), (0, 0), (7, 7), (0, 0))),
        Send("b", TokenBatch((1,), (0,), (7,), (0,))),
        Send("a", TokenOutput(2, 0, Token(7), FinishReason.LENGTH)),
    ]
