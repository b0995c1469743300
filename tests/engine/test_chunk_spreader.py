"""The real scheduler with a `ChunkSpreader`, and the sizes of the steps that it builds."""

from dataclasses import replace
from math import ceil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.core.kv import CacheSpec, Fingerprint, KVLayout
from baton.core.node import Limits
from baton.core.packed_ids import pack
from baton.core.request import Request, SamplingParams, Token
from baton.core.settings import Device, EngineSettings
from baton.engine.chunk_spreader import ChunkSpreader, spread_prompt_tokens, spreads_prompts
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.engine.step import Span, Step, StepResult, StepTiming
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.manager import KVCacheManager
from baton.kv_cache.tiers.host import HostTier
from tests.support.fakes import expected, oracle, request
from tests.support.scheduler import FakeEngine

LAYOUT = KVLayout.of([CacheSpec(1, 1)], 16, "none", element_bytes=2)


class Node:
    def __init__(self, decodes=8, budget=8192, caches=False):
        self.spreader = ChunkSpreader()
        cache = KVCacheManager(Fingerprint("", LAYOUT), BlockPool(4096), (), caches)
        limits = Limits(1 << 16, 512, budget, 100)
        self.scheduler = Scheduler(cache, limits, chunk_policy=self.spreader)
        for _ in range(decodes):
            self.add(1, max_tokens=1000)
        if decodes:
            self.step()

    def add(self, length, max_tokens=1, prompt_len=None, choices=(0,)):
        request = Request(pack([1] * length), prompt_len or length, SamplingParams(max_tokens))
        sequence = Sequence(replace(request, choices=choices))
        self.scheduler.add(sequence, self.scheduler.reserve(sequence))
        return sequence

    def step(self):
        """Runs a step, and returns its number of tokens."""
        step = self.scheduler.schedule()
        result = StepResult([(Token(0),) * span.samples for span in step.spans])
        self.scheduler.finish(step, result, StepTiming())
        return step.shape().tokens

    def compute(self, *lengths):
        """Returns the tokens of each step, until these prompts are done."""
        prompts, steps = [self.add(length) for length in lengths], []
        while not all(prompt.released for prompt in prompts):
            steps.append(self.step())
        return steps


@given(st.integers(1, 2000), st.integers(3, 1 << 20))
def test_a_step_has_a_third_of_the_backlog_rounded_up_to_256_tokens(decodes, backlog):
    total = decodes + spread_prompt_tokens(decodes, backlog)
    assert total == ceil((decodes + backlog // 3) / 256) * 256


@pytest.mark.parametrize("lengths", [(3000,), (1000, 1500, 500), (100,) * 30])
def test_steps_shrink_with_the_backlog_of_all_prompts(lengths):
    assert Node().compute(*lengths) == [1024, 768, 512, 256, 256, 8 + 224]


def test_the_token_budget_still_holds():
    assert Node(budget=300).compute(1200) == [300, 300, 256, 256, 8 + 120]


def test_a_prompt_advances_when_the_decodes_fill_a_graph_by_themselves():
    assert Node(decodes=256).compute(2) == [258]


def test_a_last_token_waits_for_the_next_step_rather_than_overflow_a_graph():
    assert Node().compute(249) == [256, 9]


def test_without_decodes_prompts_fill_the_budget():
    assert Node(decodes=0).compute(10_000) == [8192, 1808]


def test_the_last_token_of_a_prompt_is_no_decode():
    assert Node(decodes=0).compute(1, 3000) == [3001]


def test_a_prompt_that_cannot_run_yet_is_no_backlog():
    node = Node()
    node.add(9000).is_prepared = False
    assert node.compute(400) == [256, 8 + 152]


def test_a_prompt_counts_once_for_all_its_choices():
    node = Node()
    node.add(600, choices=(0, 1, 2, 3))
    assert node.step() == 256


def test_an_answer_that_is_computed_again_is_spread_like_a_prompt():
    node = Node()
    node.add(3000, max_tokens=4000, prompt_len=10)
    assert [node.step(), node.step()] == [1024, 768]


def test_equal_prompts_still_compute_their_prefix_once():
    steps = Node(caches=True).compute(1600, 1600, 1600)
    assert sum(steps) - 8 * len(steps) == 1600 + 2 * 16


@pytest.mark.parametrize(("period", "first_step"), [(1, 3008), (2, 1024), (64, 1024)])
def test_prompts_are_not_spread_while_most_steps_have_drafts(period, first_step):
    node, plain = Node(), Span(0, 5, 1, [], (), True)
    for index in range(128):
        span = plain if index % period else plain._replace(size=3, drafts=(1, 2))
        node.spreader.observe(Step((), (span,)), StepTiming())
    for _ in range(128):  # steps with chunks say nothing about drafts
        node.spreader.observe(Step((), (plain, plain._replace(size=99))), StepTiming())
    assert node.compute(3000)[0] == first_step


@given(
    sizes=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=8),
    blocks=st.integers(10, 16),
    budget=st.integers(1, 24),
    multiple=st.integers(1, 4),
    miss_period=st.sampled_from([0, 1, 7]),
    host_blocks=st.sampled_from([None, 0, 2, 40]),
)
def test_spreading_changes_no_answer_and_leaks_no_block(
    sizes, blocks, budget, multiple, miss_period, host_blocks
):
    make_tiers = None if host_blocks is None else lambda pool: [HostTier(pool, host_blocks)]
    speculator = oracle(lambda at: at % miss_period == 0) if miss_period else None
    engine = FakeEngine(blocks, budget, 5, speculator, make_tiers, ChunkSpreader(multiple))
    requests = [request(*size, seed=i, stop_token_ids=(7,)) for i, size in enumerate(sizes)]
    assert engine.run(requests) == list(map(expected, requests))
    assert engine.pool.available == blocks


def test_only_large_dense_models_on_a_gpu_spread_prompts_and_a_flag_turns_it_off():
    default, llama_8b, qwen3_600m = EngineSettings(), 16_060_000_000 // 32, 1_190_000_000 // 28
    assert spreads_prompts(default, Device.CUDA, False, llama_8b)
    assert not spreads_prompts(default, Device.CUDA, False, qwen3_600m)
    assert not spreads_prompts(default, Device.CUDA, True, llama_8b)
    assert not spreads_prompts(default, Device.CPU, False, llama_8b)
    assert not spreads_prompts(EngineSettings(spread_prompts=False), Device.CUDA, False, llama_8b)
