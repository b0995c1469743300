"""Prefix caching and the host tier through a real runner, against transformers."""

import pytest

from tests.support.engine import request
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
