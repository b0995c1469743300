"""Speculation in the scheduler, with drafters that are plugged in through the registry."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.core.errors import BatonError
from baton.core.speculation import SpeculativeConfig
from baton.engine.sequence import Sequence
from baton.engine.speculation.ngram import NgramDrafter
from baton.engine.speculation.policy import SpeculationPolicy
from baton.kv_cache.tiers.host import HostTier
from tests.support.fakes import BLOCK, NAN_DRAFT, expected, oracle, request
from tests.support.scheduler import FakeEngine, answer

CONFIG = SpeculativeConfig(method="ngram", num_speculative_tokens=4)
LOOKUP_KEYS = "prompt_lookup_min", "prompt_lookup_max"


def with_prefix_cache(pool):
    return [HostTier(pool, 0)]


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 3, 0, 1, 2, 4, 7, 1, 2], [3, 0, 1]),
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1, 2, 3, 1], []),
        ([0xD800, 0xDC00, 8, 9, 10, 0xD800, 0xDC00], [8, 9, 10]),
    ],
    ids=["repeat", "the longer match", "loop", "too short", "surrogates"],
)
def test_ngram_guesses_what_followed_last_time(tokens, guess):
    assert NgramDrafter(CONFIG).draft(Sequence(request(tokens, 9)), 3, 1) == guess


@pytest.mark.parametrize(
    ("unverified", "guess"), [((), [4, 5]), ((3, 4), [6, 7]), ((3, 0), [5, 6]), ((0, 4), [4, 5])]
)
def test_ngram_guesses_past_what_it_expects_of_the_step_in_flight(unverified, guess):
    sequence = Sequence(request([1, 2, 3, 4, 5, 6, 7, 8, 1, 2], 9))
    sequence.num_pending_tokens, sequence.unverified_drafts = 1, unverified
    assert NgramDrafter(CONFIG).draft(sequence, 2, 1) == guess


@given(
    tokens=st.lists(st.integers(0, 2), min_size=1, max_size=40),
    sizes=st.lists(st.integers(1, 6), min_size=2, max_size=2).map(sorted),
)
def test_ngram_takes_the_latest_of_the_longest_matches(tokens, sizes):
    matches = [
        (size, end)
        for size in range(sizes[0], sizes[1] + 1)
        for end in range(size, len(tokens))
        if tokens[end - size : end] == tokens[-size:]
    ]
    guess = (tokens[max(matches)[1] :] * 3)[:3] if matches else []
    config = CONFIG.model_copy(update=dict(zip(LOOKUP_KEYS, sizes, strict=True)))
    assert NgramDrafter(config).draft(Sequence(request(tokens, 9)), 3, 1) == guess


@pytest.mark.parametrize(("batch_size", "guess"), [(1, [3, 4]), (5, [3, 4]), (6, [])])
def test_the_sequences_of_a_step_share_the_tokens_that_ngram_searches(batch_size, guess):
    sequence = Sequence(request([*range(1, 100_000), 1, 2], 9))
    assert NgramDrafter(CONFIG).draft(sequence, 2, batch_size) == guess


def test_right_drafts_give_five_tokens_a_step():
    engine = FakeEngine(seqs=1, speculator=oracle(lambda at: False))
    sequence = engine.add(request(3, 41))
    assert [len(outcomes) for outcomes in iter(engine.step, None) if outcomes] == [1] + [5] * 8
    assert answer(sequence) == expected(sequence.request)


def test_the_next_step_is_launched_before_the_drafts_are_verified():
    engine = FakeEngine(speculator=oracle(lambda at: at == 5))
    sequence = engine.add(request(3, 30))
    engine.step()
    [ahead], [behind] = engine.in_flight[0].spans, engine.launch().spans
    assert (ahead.start, ahead.size, ahead.max_shift) == (3, 5, 0)
    assert (behind.start, behind.size, behind.max_shift, behind.token_ids) == (4, 5, 4, [])
    assert len(sequence.block_table.groups[0].blocks) * BLOCK >= 4 + 4 + 5
    assert [len(engine.finish()), len(engine.finish())] == [2, 1]


def test_a_step_with_part_of_a_prompt_has_no_drafts_but_may_follow_some():
    engine = FakeEngine(speculator=oracle(lambda at: False))
    first = engine.add(request(3, 30))
    engine.step()
    second = engine.add(request(6, 2))
    assert [(span.size, span.max_shift) for span in engine.launch().spans] == [(1, 4), (6, 0)]
    engine.drain()
    assert [answer(first), answer(second)] == [expected(first.request), expected(second.request)]


def test_no_sequence_gets_more_drafts_than_decode_attention_takes():
    engine = FakeEngine(budget=64, speculator=oracle(lambda at: False, drafts=32))
    engine.add(request(3, 60))
    assert max(len(outcomes) for outcomes in iter(engine.step, None)) == 16


def test_a_block_is_not_cached_while_a_draft_may_spoil_its_last_token():
    engine = FakeEngine(speculator=oracle(lambda at: at == 6), make_tiers=with_prefix_cache)
    first = engine.add(request(3, 20))
    engine.step()
    assert NAN_DRAFT in engine.in_flight[0].spans[0].drafts
    second = engine.add(request([*first.token_ids, 1], 5))  # its first block is the same
    engine.drain()
    assert [answer(first), answer(second)] == [expected(first.request), expected(second.request)]


def drafted_tokens(length, errs_at, **options):
    engine = FakeEngine(blocks=64, speculator=oracle(errs_at, policy=SpeculationPolicy, **options))
    engine.add(request(3, length))
    engine.drain()
    return engine.scheduler.stats().drafted_tokens


def test_wrong_drafts_are_soon_tried_only_rarely():
    assert 0 < drafted_tokens(200, lambda at: True) <= 16 * 4


def test_a_drafter_with_credit_does_not_back_off_after_one_miss():
    with_credit, without = (
        drafted_tokens(60, lambda at: at % 12 == 11, max_credit=credit) for credit in (2, 0)
    )
    assert with_credit > without


@given(
    sizes=st.lists(st.tuples(st.integers(1, 15), st.integers(1, 24)), min_size=1, max_size=5),
    blocks=st.integers(10, 16),
    budget=st.integers(1, 24),
    period=st.integers(1, 9),
    make_tiers=st.sampled_from([None, with_prefix_cache]),
)
def test_drafts_change_no_answer_and_leak_no_block(sizes, blocks, budget, period, make_tiers):
    engine = FakeEngine(blocks, budget, 8, oracle(lambda at: at % period == 0), make_tiers)
    requests = [request(*size, seed=i, stop_token_ids=(7,)) for i, size in enumerate(sizes)]
    assert engine.run(requests) == list(map(expected, requests))
    # These read whatever the answers have left in the prefix cache.
    longer = [request([*each.token_ids, *expected(each)], 1) for each in requests]
    assert engine.run(longer) == list(map(expected, longer))
    assert engine.pool.available == blocks


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"method": "eagle"}', "method: .*'ngram'"),
        ('{"method": "ngram", "model": "x"}', "ngram has no draft model"),
        ('{"method": "draft_model"}', "draft_model needs the key model"),
        ('{"method": "ngram", "prompt_lookup_min": 9}', "above prompt_lookup_max"),
        ('{"method": "mtp", "prompt_lookup_max": 3}', "prompt_lookup_max is only for ngram"),
        ("ngram", "Invalid JSON"),
    ],
)
def test_a_bad_config_is_refused_by_name(text, words):
    with pytest.raises(BatonError, match=f"--speculative-config: .*{words}"):
        SpeculativeConfig.parse(text)
