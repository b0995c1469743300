"""Speculation in the scheduler, with drafters that are plugged in through the registry."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.core.errors import BatonError
from baton.core.speculation import SpeculativeConfig
from baton.engine.sequence import Sequence
from baton.engine.speculation.ngram import NgramDrafter
from baton.engine.speculation.registry import DRAFTERS
from baton.engine.speculation.speculator import Speculator
from tests.support.fakes import expected, request
from tests.support.scheduler import FakeEngine, answer

CONFIG = SpeculativeConfig(method="ngram", num_speculative_tokens=4)


@pytest.fixture(scope="module")
def oracle():
    """Makes a speculator that knows the answer, but errs at the positions that `errs_at` picks."""

    def make(errs_at, max_credit=0):
        class Oracle(NgramDrafter):
            def draft(self, sequence, count):
                whole = [*sequence.request.token_ids, *expected(sequence.request)]
                wrong = [token + errs_at(at) for at, token in enumerate(whole)]
                return wrong[len(sequence.token_ids) :][:count]

        Oracle.max_credit = max_credit
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(DRAFTERS, "ngram", Oracle)
            return Speculator(CONFIG, memory_bound_tokens=16)

    return make


def steps_to_finish(engine):
    return sum(1 for _ in iter(engine.step, None))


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
    assert NgramDrafter(CONFIG).draft(Sequence(request(tokens, 9)), 3) == guess


def test_right_drafts_give_five_tokens_a_step(oracle):
    engine = FakeEngine(seqs=8, speculator=oracle(lambda at: False))
    sequence = engine.add(request(3, 41))
    assert steps_to_finish(engine) == 1 + 8
    assert answer(sequence) == expected(sequence.request)


def test_wrong_drafts_are_soon_tried_only_rarely(oracle):
    engine = FakeEngine(blocks=64, seqs=8, speculator=oracle(lambda at: True))
    engine.add(request(3, 200))
    engine.drain()
    assert (engine.scheduler.stats().accepted_tokens, engine.scheduler.stats().drafted_tokens) == (
        0,
        8 * 4,
    )


def test_a_drafter_with_credit_does_not_back_off_after_one_miss(oracle):
    def drafted(max_credit):
        engine = FakeEngine(
            blocks=64, seqs=8, speculator=oracle(lambda at: at % 6 == 3, max_credit)
        )
        engine.add(request(3, 60))
        engine.drain()
        return engine.scheduler.stats().drafted_tokens

    assert drafted(max_credit=2) > drafted(max_credit=0)


def test_a_stateful_logits_processor_gets_no_drafts(oracle):
    engine = FakeEngine(seqs=8, speculator=oracle(lambda at: False))
    engine.add(request(3, 20, presence_penalty=1.0))
    engine.drain()
    assert not engine.scheduler.stats().drafted_tokens


@given(
    sizes=st.lists(st.tuples(st.integers(1, 15), st.integers(1, 24)), min_size=1, max_size=5),
    blocks=st.integers(10, 16),
    budget=st.integers(1, 12),
    period=st.integers(1, 9),
)
def test_drafts_change_no_answer_and_leak_no_block(oracle, sizes, blocks, budget, period):
    engine = FakeEngine(blocks, budget, 8, oracle(lambda at: at % period == 0))
    requests = [request(*size, seed=i, stop_token_ids=(7,)) for i, size in enumerate(sizes)]
    assert engine.run(requests) == list(map(expected, requests))
    assert engine.pool.available == blocks


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"method": "eagle"}', "method: .*'ngram'"),
        ('{"method": "ngram", "model": "x"}', "model: Extra"),
        ('{"method": "ngram", "prompt_lookup_min": 9}', "above prompt_lookup_max"),
        ('{"method": "mtp", "prompt_lookup_max": 3}', "prompt_lookup_max is only for ngram"),
        ("ngram", "Invalid JSON"),
    ],
)
def test_a_bad_config_is_refused_by_name(text, words):
    with pytest.raises(BatonError, match=f"--speculative-config: .*{words}"):
        SpeculativeConfig.parse(text)
