"""Prefix caching and the host tier through a real runner, against transformers."""

import pytest

from baton.worker import shared_prefixes
from tests.support.engine import DEVICES, Engine, request
from tests.support.reference import random_prompts

pytestmark = pytest.mark.model


def test_a_cold_cache_a_warm_one_and_host_memory_give_transformers_answer(engine, tiny_reference):
    cache = engine.cache(blocks=16, host_blocks=64)
    prompt, crowd = random_prompts([70, 115])
    hits = []
    for tokens in (prompt, prompt, crowd, prompt):
        [answer] = engine.run(request(tokens), cache=cache)
        tiny_reference.assert_greedy(tokens, answer.ids)
        truth = tiny_reference.logprobs(tokens, answer.ids)[range(10), answer.ids]
        assert [t.logprobs.chosen for t in answer.tokens] == pytest.approx(truth, abs=2e-4)
        hits.append((engine.stats.hit_tokens, engine.stats.host_hit_tokens))
    assert hits == [(0, 0), (64, 0), (64, 0), (64, 64)]


def test_a_prompt_reads_what_its_neighbour_writes_in_the_same_step(engine, tiny_reference):
    cache, [start] = engine.cache(), random_prompts([8])
    prompts = [[*start, 1, 2], [*start, 3], [*start, 4, 5, 6]]
    for prompt, answer in zip(
        prompts, engine.run(*map(request, prompts), cache=cache), strict=True
    ):
        tiny_reference.assert_greedy(prompt, answer.ids)
    assert engine.stats.hit_tokens == 16


@pytest.mark.parametrize("device", DEVICES)
def test_sequences_that_read_their_prefix_together_give_transformers_answers(
    device, tiny_model, tiny_reference, monkeypatch
):
    """The CPU's back end ignores the plan, so there this shows only that the runner makes one."""
    plans, plan_prefixes = [], shared_prefixes.plan_prefixes
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES", 1024)
    monkeypatch.setattr("baton.kernels.attention.cpu_backend.CpuBackend.uses_shared_prefixes", True)
    monkeypatch.setattr(
        "baton.worker.input_batch.plan_prefixes",
        lambda *arguments: plans.append(plan_prefixes(*arguments)) or plans[-1],
    )
    engine = Engine(tiny_model, device=device, budget=24, max_len=320)
    cache, (start, *ends) = engine.cache(), random_prompts([264, 1, 3, 9, 20, 30])
    engine.run(request(start), cache=cache)
    prompts = [[*start, *end] for end in ends]
    answers = engine.run(*map(request, prompts), cache=cache)
    for prompt, answer in zip(prompts, answers, strict=True):
        tiny_reference.assert_greedy(prompt, answer.ids)
        truth = tiny_reference.logprobs(prompt, answer.ids)[range(10), answer.ids]
        assert [t.logprobs.chosen for t in answer.tokens] == pytest.approx(truth, abs=2e-4)
    assert [(256, 0, 2)] in [plan.spans[:1] for plan in plans]
