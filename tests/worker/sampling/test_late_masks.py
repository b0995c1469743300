"""A sequence whose mask is late sits steps out, and its answer is the same."""

import random

import pytest
from llguidance import LLMatcher

from baton.sandbox.process import SandboxProcess
from tests.support.engine import request
from tests.support.reference import random_prompts

pytestmark = pytest.mark.model

PROMPTS = random_prompts([27, 16, 7, 30])
PAIRS = LLMatcher.grammar_from_regex("([0-9][a-z])*")


@pytest.mark.parametrize(("blocks", "shares"), [(64, False), (64, True), (16, True)])
def test_late_masks_change_no_answer(engine, tiny_reference, monkeypatch, blocks, shares):
    options = {"grammar": PAIRS, "temperature": 1.0, "frequency_penalty": 0.5, "top_logprobs": 0}
    requests = [request(prompt, 36, seed=n, **options) for n, prompt in enumerate(PROMPTS[1:])]
    requests.append(request(PROMPTS[0], 20))
    wanted = engine.run(*requests)

    draw, has_answered = random.Random(0), SandboxProcess.has_answered
    monkeypatch.setattr(
        SandboxProcess, "has_answered", lambda *a: draw.random() < 0.3 and has_answered(*a)
    )
    answers = engine.run(*requests, cache=engine.cache(blocks, shares=shares))
    assert any(result.deferred and any(result.tokens) for _, result in engine.history)
    assert bool(engine.stats.preemptions) == (blocks < 64)
    assert [answer.ids for answer in answers] == [answer.ids for answer in wanted]
    for prompt, answer in zip(PROMPTS[1:], answers, strict=False):
        truth = tiny_reference.logprobs(prompt, answer.ids)
        expected = [row[token_id].item() for row, token_id in zip(truth, answer.ids, strict=True)]
        assert [t.logprobs.chosen for t in answer.tokens] == pytest.approx(expected, abs=1e-3)
