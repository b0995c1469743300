"""Several choices, prompt outputs and failing requests, with a hand-off and without one."""

import pytest

from baton.core.request import PoolingType
from tests.support.fakes import FakeCluster, FakeNode, answer, expected, request


@pytest.fixture(params=["prefill-0 decode-0", "mixed-0"])
def cluster(request):
    cluster = FakeCluster([FakeNode(name) for name in request.param.split()])
    yield cluster
    cluster.settle()
    cluster.assert_idle()


def computed_tokens(cluster):
    return sum(node.scheduler.stats().computed_tokens for node in cluster.nodes.values())


@pytest.mark.parametrize("prompt", [1, 8, 10])
@pytest.mark.parametrize("max_tokens", [1, 7])
def test_choices_share_one_computation_of_the_prompt(cluster, prompt, max_tokens):
    sequences = cluster.submit_choices(request(prompt, max_tokens), 3)
    cluster.settle()
    assert [answer(sequence) for sequence in sequences] == [
        expected(sequence.request) for sequence in sequences
    ]
    assert computed_tokens(cluster) == prompt + 3 * (max_tokens - 1)
    assert len(sequences[0].record.attempts) == 1


@pytest.mark.parametrize(("prompt", "count"), [(5, 9), (60, 2)])
def test_choices_that_no_node_could_hold_together_run_apart(cluster, prompt, count):
    sequences = cluster.submit_choices(request(prompt, 3), count)
    cluster.settle()
    assert [answer(sequence) for sequence in sequences] == [
        expected(sequence.request) for sequence in sequences
    ]


def test_a_preempted_prompt_keeps_no_blocks_for_its_choices():
    cluster = FakeCluster([FakeNode("mixed-0", blocks=12, budget=2)])
    sequences = [cluster.submit(request(4, 44)), *cluster.submit_choices(request(24, 2), 3)]
    preempted = cluster.nodes["mixed-0"].scheduler.preempted
    cluster.settle(until=lambda: preempted)
    assert preempted[0].num_forks == 3
    cluster.settle()
    assert [answer(sequence) for sequence in sequences] == [
        expected(sequence.request) for sequence in sequences
    ]
    cluster.assert_idle()


def test_one_choice_stops_and_the_other_goes_on(cluster):
    stopped, other = cluster.submit_choices(request(5, 24), 2)
    cluster.settle(until=lambda: stopped.tokens)
    cluster.dispatcher.withdraw(stopped)
    cluster.flush_router()
    cluster.settle()
    assert answer(other) == expected(other.request)
    assert computed_tokens(cluster) < 5 + 2 * 23


def test_a_prompts_logprobs_are_whole_by_the_first_token(cluster):
    sequence = cluster.submit(request(20, 3, prompt_logprobs=0))
    cluster.settle(until=lambda: sequence.tokens)
    assert [each.chosen for each in sequence.prompt_logprobs] == list(range(2, 21))


def test_a_prompt_that_is_recomputed_after_a_failure_gives_its_logprobs_once():
    cluster = FakeCluster([FakeNode("prefill-0"), FakeNode("decode-0", budget=7)])
    sequence = cluster.submit(request(40, 3, prompt_logprobs=0))
    cluster.settle(until=lambda: sequence.prompt_logprobs)
    cluster.kill("prefill-0")
    cluster.settle()
    assert len(sequence.record.attempts) == 2
    assert [each.chosen for each in sequence.prompt_logprobs] == list(range(2, 41))


def test_a_grammar_that_cannot_be_met_is_the_requests_fault(cluster):
    failing = cluster.submit_choices(request(5, 4, grammar=""), 2)
    neighbour = cluster.submit(request(5, 4, grammar="fine"))
    cluster.settle()
    assert [(sequence.error.status, sequence.tokens) for sequence in failing] == [(400, [])] * 2
    assert answer(neighbour) == expected(neighbour.request)


def test_an_embedding_needs_no_decode_node():
    cluster = FakeCluster([FakeNode("prefill-0"), FakeNode("decode-0")])
    sequence = cluster.submit(request(9, 1, pooling=PoolingType.LAST))
    cluster.settle()
    assert sequence.finish_reason
    assert [(a.decode_node, a.prefill_node) for a in sequence.record.attempts] == [
        ("prefill-0", None)
    ]
