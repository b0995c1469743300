"""Of the two nodes of a hand-off, one evicts the prompt early, so that their pools add up."""

import random
from dataclasses import replace

import pytest

from baton.core.node import NodeRole
from baton.core.rates import LoadRate, Rates
from router.placement.copies import choose_copy_holder
from router.placement.nodes import NodeView
from tests.support.fakes import (
    BLOCK,
    LAYOUT,
    STATE_LAYOUTS,
    WINDOW_LAYOUTS,
    FakeCluster,
    FakeNode,
    answer,
    expected,
    request,
)

BLOCKS, PROMPT, ANSWER = 96, 8 * BLOCK, BLOCK + 1  # a pool holds 12 prompts, or 10 with answers
FAST, SLOW = 0.1, 0.9  # a token's time to be read, over its time to be computed


class Pair(FakeCluster):
    """A prefill node and a decode node, which serve one request every ten seconds."""

    def __init__(self, read_share, blocks=BLOCKS, host_blocks=0):
        options = {"shares": True, "blocks": blocks, "budget": 64, "host_blocks": host_blocks}
        super().__init__([FakeNode(name, **options) for name in ("prefill-0", "decode-0")])
        size = LAYOUT.block_bytes()
        self._rates = Rates(
            1e-4, 0, (LoadRate("decode-0", size / BLOCK / read_share / 1e-4, size),)
        )

    def start(self, prompt, choices=1):
        self.dispatcher.receive("prefill-0", self._rates)
        return self.submit_choices(request(prompt, ANSWER), choices)

    def serve(self, prompt):
        [sequence] = self.start(prompt)
        self.settle()
        self.tick(10.0)
        self.settle()
        assert answer(sequence) == expected(sequence.request)
        self.assert_idle()
        return sequence


def next_turn(sequence):
    return [*sequence.request.token_ids, *answer(sequence), 1]


@pytest.mark.parametrize("age", [1, 13, 16])
def test_two_pools_keep_more_conversations_than_one_holds_with_their_answers(age):
    pair = Pair(FAST)
    first_turns = [pair.serve([number] * PROMPT) for number in range(45)]
    assert pair.serve(next_turn(first_turns[-age])).cached_tokens == PROMPT + BLOCK


@pytest.mark.parametrize(("age", "cached"), [(10, PROMPT + BLOCK), (13, 0)])
def test_both_nodes_keep_a_prompt_if_reads_are_slow(age, cached):
    pair = Pair(SLOW)
    first_turns = [pair.serve([number] * PROMPT) for number in range(45)]
    hits = pair.serve(next_turn(first_turns[-age])).hits
    assert hits.total == cached
    assert hits.peer <= BLOCK


def test_a_prefix_that_is_used_again_stays_on_both_nodes():
    pair, system = Pair(FAST), [49] * PROMPT
    pair.serve(system)
    for number in range(40):
        sequence = pair.serve(system + [number] * 3 * BLOCK)
        assert sequence.hits.device == PROMPT
        assert sequence.record.attempts[0].transfer.sent_tokens == 3 * BLOCK


@pytest.mark.parametrize("seed", range(4))
def test_overlapping_requests_with_copies_change_no_answer_and_leak_no_block(seed):
    pair, draw, sequences = Pair(FAST, 32, 8 * (seed % 2)), random.Random(seed), []
    for _ in range(40):
        prompt = [draw.randrange(8)] * draw.randrange(1, PROMPT)
        if sequences and draw.random() < 0.5:
            prompt = next_turn(draw.choice(sequences))[: PROMPT + 2 * BLOCK]
        sequences += pair.start(prompt, choices=draw.choice((1, 1, 2)))
        pair.settle(until=lambda: draw.random() < 0.05)
        pair.tick(draw.choice((0.0, 1.0)))
    pair.settle()
    assert [answer(each) for each in sequences] == [expected(each.request) for each in sequences]
    pair.assert_idle()


def view(name, age_s, read_share=FAST, **options):
    node = FakeNode(name, **{"shares": True} | options)
    status = replace(node.core.status(), cache_age_s=age_s)
    return NodeView(node.info, status, read_share=read_share)


@pytest.mark.parametrize(("decode_age_s", "holder"), [(0, NodeRole.DECODE), (90, NodeRole.PREFILL)])
def test_the_node_whose_cache_reaches_further_back_keeps_the_prompt(decode_age_s, holder):
    assert choose_copy_holder(view("prefill-0", 60), view("decode-0", decode_age_s)) is holder


@pytest.mark.parametrize(
    "options",
    [
        {"read_share": None},
        {"read_share": SLOW},
        {"shares": False},
        {"store_ranks": 1},
        {"layout": WINDOW_LAYOUTS["windows-and-full"]},
        {"layout": STATE_LAYOUTS["states-and-full"]},
    ],
)
def test_both_nodes_keep_the_prompt_where_an_early_eviction_could_lose_it(options):
    assert choose_copy_holder(view("prefill-0", 60, **options), view("decode-0", 90)) is None
