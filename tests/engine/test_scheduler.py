from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from baton.core.kv import Fingerprint
from baton.core.node import Limits
from baton.core.request import FinishReason
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.engine.step import StepTiming
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.manager import KVCacheManager
from tests.support.fakes import BLOCK, LAYOUT, FakeRunner, expected, request


class Engine:
    def __init__(self, blocks=32, budget=8, seqs=4, speculator=None):
        self.pool = BlockPool(blocks)
        cache = KVCacheManager(Fingerprint("", LAYOUT), self.pool, enable_prefix_caching=False)
        self.scheduler = Scheduler(cache, Limits(blocks * BLOCK, seqs, budget, 100), speculator)
        self.runner = FakeRunner()
        self.in_flight = deque()

    def reserve(self, blocks):
        return self.scheduler.reserve(Sequence(request(blocks * BLOCK - 1, 1)))

    def add(self, request):
        sequence = Sequence(request)
        if (reservation := self.scheduler.reserve(sequence)) is None:
            return None
        self.scheduler.add(sequence, reservation)
        return sequence

    def launch(self):
        if step := self.scheduler.schedule():
            self.in_flight.append(step)
        return step

    def finish(self):
        step = self.in_flight.popleft()
        return self.scheduler.finish(step, self.runner.run(step), StepTiming())

    def turn(self):
        while self.launch():
            pass
        return self.finish() if self.in_flight else None

    def drain(self):
        return [sample for samples in iter(self.turn, None) for sample in samples]


def answer(sequence):
    return sequence.token_ids[sequence.request.prompt_len :].tolist()


def test_a_long_prompt_is_cut_into_chunks_and_only_the_last_samples():
    engine = Engine(budget=8)
    engine.add(request(19, 1))
    spans = []
    while step := engine.launch():
        spans += step.spans
        engine.finish()
    shares = [(span.start, span.size, span.samples) for span in spans]
    assert shares == [(0, 8, False), (8, 8, False), (16, 3, True)]


def test_the_next_step_is_scheduled_before_its_input_token_is_known():
    engine = Engine()
    engine.add(request(3, 5))
    engine.launch()
    [span] = engine.launch().spans
    assert (span.start, span.size, span.token_ids) == (3, 1, [])
    assert engine.launch() is None


def test_a_stream_gets_its_token_while_an_older_prompt_is_still_being_computed():
    engine = Engine(budget=8)
    engine.add(request(40, 1))
    stream = engine.add(request(1, 3))
    assert [(span.row, span.size) for span in engine.launch().spans] == [
        (stream.rows[0], 1),
        (0, 7),
    ]


def test_nothing_is_computed_for_the_last_token():
    engine = Engine()
    engine.add(request(5, 3))
    assert [sample.finish_reason for sample in engine.drain()] == [None, None, FinishReason.LENGTH]
    assert engine.scheduler.stats().computed_tokens == 5 + 2


def test_a_stop_token_discards_the_token_already_in_flight():
    stop = expected(request(5, 9))[0]
    engine = Engine()
    sequence = engine.add(request(5, 9, stop_token_ids=(stop,)))
    assert [sample.finish_reason for sample in engine.drain()] == [FinishReason.STOP]
    assert answer(sequence) == [stop]


def test_blocks_stay_held_until_the_steps_that_write_them_finish():
    engine = Engine()
    sequence = engine.add(request(6, 9))
    engine.launch(), engine.launch()
    engine.scheduler.release(sequence)
    engine.scheduler.release(sequence)
    assert engine.finish() == []
    assert engine.pool.counts().held == 3
    assert engine.finish() == []
    assert engine.pool.counts().held == 0


def test_a_reservation_is_all_or_nothing():
    engine = Engine(blocks=4, seqs=2)
    assert engine.reserve(5) is None
    assert engine.pool.available == 4
    first = engine.reserve(1)
    assert engine.reserve(1)
    assert engine.reserve(1) is None
    engine.scheduler.cancel(first)
    assert engine.reserve(3)


def test_the_youngest_is_preempted_and_no_newcomer_takes_its_place():
    engine = Engine(blocks=5)
    requests = request(4, 14), request(5, 12)
    old, young = map(engine.add, requests)
    while not young.preemptions:
        engine.turn()
    assert engine.pool.available
    assert engine.reserve(1) is None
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
    engine = Engine(blocks, budget, seqs)
    requests = [request(*size, seed=i, stop_token_ids=(7,)) for i, size in enumerate(sizes)]
    sequences = []
    for each in requests:
        while not (sequence := engine.add(each)):
            assert engine.turn() is not None
        sequences.append(sequence)
    engine.drain()
    assert list(map(answer, sequences)) == list(map(expected, requests))
    assert engine.pool.available == blocks
