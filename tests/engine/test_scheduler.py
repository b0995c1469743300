"""The scheduler, with a fake model that reads every KV slot of a sequence."""

from hypothesis import given
from hypothesis import strategies as st

from baton.core.request import FinishReason
from baton.engine.sequence import Sequence
from tests.support.fakes import BLOCK, expected, request
from tests.support.scheduler import FakeEngine, answer


def reserve(engine, blocks):
    return engine.scheduler.reserve(Sequence(request(blocks * BLOCK - 1, 1)))


def test_a_long_prompt_is_cut_into_chunks_and_only_the_last_samples():
    engine = FakeEngine(budget=8)
    engine.add(request(19, 1))
    spans = []
    while step := engine.launch():
        spans += step.spans
        engine.finish()
    shares = [(span.start, span.size, span.samples) for span in spans]
    assert shares == [(0, 8, False), (8, 8, False), (16, 3, True)]


def test_the_next_step_is_scheduled_before_its_input_token_is_known():
    engine = FakeEngine()
    engine.add(request(3, 5))
    engine.launch()
    [span] = engine.launch().spans
    assert (span.start, span.size, span.token_ids) == (3, 1, [])
    assert engine.launch() is None


def test_a_decode_gets_its_token_while_an_older_prompt_is_still_being_computed():
    engine = FakeEngine(budget=8)
    engine.add(request(40, 1))
    decode = engine.add(request(1, 3))
    assert [(span.row, span.size) for span in engine.launch().spans] == [
        (decode.rows[0], 1),
        (0, 7),
    ]


def test_nothing_is_computed_for_the_last_token():
    engine = FakeEngine()
    engine.add(request(5, 3))
    assert [sample.finish_reason for sample in engine.drain()] == [None, None, FinishReason.LENGTH]
    assert engine.scheduler.stats().computed_tokens == 5 + 2


def test_a_stop_token_discards_the_token_already_in_flight():
    stop = expected(request(5, 9))[0]
    engine = FakeEngine()
    sequence = engine.add(request(5, 9, stop_token_ids=(stop,)))
    assert [sample.finish_reason for sample in engine.drain()] == [FinishReason.STOP]
    assert answer(sequence) == [stop]


def test_blocks_stay_held_until_the_steps_that_write_them_finish():
    engine = FakeEngine()
    sequence = engine.add(request(6, 9))
    engine.launch(), engine.launch()
    engine.scheduler.release(sequence)
    engine.scheduler.release(sequence)
    assert engine.finish() == []
    assert engine.pool.counts().held == 3
    assert engine.finish() == []
    assert engine.pool.counts().held == 0


def test_a_reservation_is_all_or_nothing():
    engine = FakeEngine(blocks=4, seqs=2)
    assert reserve(engine, 5) is None
    assert engine.pool.available == 4
    first = reserve(engine, 1)
    assert reserve(engine, 1)
    assert reserve(engine, 1) is None
    engine.scheduler.cancel(first)
    assert reserve(engine, 3)


def test_the_youngest_is_preempted_and_no_newcomer_takes_its_place():
    engine = FakeEngine(blocks=5)
    requests = request(4, 14), request(5, 12)
    old, young = map(engine.add, requests)
    while not young.preemptions:
        engine.step()
    assert engine.pool.available
    assert reserve(engine, 1) is None
    engine.drain()
    assert old.preemptions == 0
    assert [answer(old), answer(young)] == list(map(expected, requests))


@given(
    sizes=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=8),
    blocks=st.integers(10, 16),
    budget=st.integers(1, 12),
    seqs=st.integers(1, 5),
)
def test_answers_do_not_depend_on_chunks_neighbours_or_preemption(sizes, blocks, budget, seqs):
    engine = FakeEngine(blocks, budget, seqs)
    requests = [request(*size, seed=i, stop_token_ids=(7,)) for i, size in enumerate(sizes)]
    assert engine.run(requests) == list(map(expected, requests))
    assert engine.pool.available == blocks
