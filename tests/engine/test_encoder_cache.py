"""The encoder's budget and cache, with the scheduler and the fake model."""

from collections import deque
from dataclasses import replace
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.core.kv import Fingerprint
from baton.core.node import Limits
from baton.engine.encoder_cache import PAGE_TOKENS, EncoderCacheManager, EncoderLimits, LoadedTile
from baton.engine.outcomes import SampledToken
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.engine.step import StepTiming
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.manager import KVCacheManager
from tests.support.fakes import LAYOUT, FakeRunner, expected, image, request

LARGEST, BUDGET, STEP_TOKENS = 40, 10, 44


class Node:
    """A scheduler with two steps in flight, whose sequences get their pixels at once."""

    def __init__(self, cache_tokens=LARGEST, is_bidirectional=False):
        limits = EncoderLimits(LARGEST, BUDGET, cache_tokens, is_bidirectional)
        self.scheduler = Scheduler(
            KVCacheManager(Fingerprint("", LAYOUT), BlockPool(1000), [], False),
            Limits(1000, 8, STEP_TOKENS, 100, LARGEST),
            encoder_cache=EncoderCacheManager(limits),
        )
        self.steps, self._runner, self._launched = [], FakeRunner(), deque()
        self.answers = {}

    def add(self, *sizes, digest=b"a", max_tokens=2):
        """Adds a prompt with an image that has tiles of these sizes, or else a short text."""
        media = (image(digest + bytes(sizes), 0, *sizes),) if sizes else ()
        sequence = Sequence(replace(request(sum(sizes) + 2, max_tokens), media=media))
        self.scheduler.add(sequence, self.scheduler.reserve(sequence))
        tiles = [
            LoadedTile(item.digest + bytes([index]), tile, item.digest.ljust(tile.size_bytes))
            for item in media
            for index, tile in enumerate(item.tiles)
        ]
        self.scheduler.encoder_cache.set_tiles(sequence, tiles)
        self.scheduler.mark_prepared(sequence)
        self.answers[sequence] = []
        return sequence

    def run(self, steps=1000):
        while steps and not self.scheduler.is_idle:
            steps -= 1
            while step := self.scheduler.schedule():
                self.steps.append(step)
                self._launched.append((step, self._runner.run(step)))
            for outcome in self.scheduler.finish(*self._launched.popleft(), StepTiming()):
                assert isinstance(outcome, SampledToken)
                self.answers[outcome.sequence].append(outcome.token.id)

    @property
    def tasks(self):
        return [task for step in self.steps for task in step.encoder_tasks]


_PROMPTS = st.tuples(st.lists(st.integers(1, LARGEST), max_size=3), st.sampled_from([b"a", b"b"]))
_ACTIONS = st.one_of(_PROMPTS, st.integers(1, 3), st.sampled_from(["abort", "reset"]))


@given(st.lists(_ACTIONS, max_size=8), st.sampled_from([LARGEST, 9 * PAGE_TOKENS]), st.booleans())
def test_answers_are_right_and_shared_steps_keep_the_budget(actions, cache_tokens, bidirectional):
    node = Node(cache_tokens, bidirectional)
    for action in actions:
        match action:
            case sizes, digest:
                node.add(*sizes, digest=digest, max_tokens=6)
            case "abort" if node.scheduler.running:
                node.scheduler.release(sequence := [*node.scheduler.running][-1])
                del node.answers[sequence]
            case "reset":
                node.scheduler.encoder_cache.reset()
            case int():
                node.run(action)
    node.run()
    assert node.scheduler.is_idle
    for sequence, answer in node.answers.items():
        assert answer == expected(sequence.request)

    done = 0.0
    for step in node.steps:
        work = 0.0
        for task in step.encoder_tasks:
            work += task.tile.num_tokens * (task.done - (0 if task.pixels else done))
            done = task.done
        has_decodes = any(span.samples and not span.token_ids for span in step.spans)
        assert work <= BUDGET + 1e-9 or not has_decodes
        ends = {span.row: span.start + span.size for span in step.spans}
        assert not bidirectional or all(each.end <= ends[each.row] for each in step.encoder_inputs)


def test_a_large_tile_is_spread_over_the_steps_of_a_running_decode():
    node = Node()
    node.add(max_tokens=20)
    node.run(2)
    node.add(LARGEST)
    node.run()
    shares = [(task.done, task.pixels is not None) for task in node.tasks]
    assert shares == [(0.25, True), (0.5, False), (0.75, False), (1, False)]
    assert all(step.spans[0].row == 0 for step in node.steps if step.encoder_tasks)


def test_a_large_tile_takes_one_step_if_nobody_waits():
    node = Node()
    node.add(LARGEST)
    node.run()
    assert [task.done for task in node.tasks] == [1]
    assert node.steps[0].spans[0].samples


def test_a_chunk_ends_before_the_first_tile_that_is_over_the_budget():
    node = Node(cache_tokens=9 * PAGE_TOKENS)
    node.add(4, 4, 4, 4, 4)
    node.run()
    assert [*accumulate(step.spans[0].size for step in node.steps[:3])] == [9, 17, 22]


@pytest.mark.parametrize(
    ("resets", "wanted"), [(False, [1, 2, 2, 3, 3, 4]), (True, [1, 2, 3, 4, 5, 6])]
)
def test_a_tile_is_encoded_again_only_after_its_eviction_or_a_reset(resets, wanted):
    node, totals = Node(cache_tokens=2 * PAGE_TOKENS), []
    for digest in b"abacab":
        node.add(PAGE_TOKENS, digest=bytes([digest]))
        node.run()
        totals.append(len(node.tasks))
        if resets:
            node.scheduler.reset_caches()
    assert totals == wanted
