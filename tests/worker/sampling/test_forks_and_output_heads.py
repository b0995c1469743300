"""Several choices, prompt log-probabilities and embeddings, through a real runner."""

import pytest
import torch

from baton.core.request import PoolingType
from tests.support.engine import request
from tests.support.reference import random_prompts

pytestmark = pytest.mark.model


@pytest.mark.parametrize("length", [1, 16, 29])
@pytest.mark.parametrize("penalty", [{}, {"presence_penalty": 1.0}])
def test_forked_choices_equal_those_computed_alone(engine, length, penalty):
    [prompt], options = random_prompts([length]), {"temperature": 1.0, "seed": 3, **penalty}
    [together] = engine.run(request(prompt, 20, choices=(0, 1, 2), **options), blocks=8)
    alone = engine.run(*(request(prompt, 20, choices=(each,), **options) for each in range(3)))
    assert len({tuple(answer.ids) for answer in alone}) == 3
    for choice, answer in enumerate(alone):
        assert [token.id for token in together.choices[choice]] == answer.ids
        logprobs = [token.logprobs.chosen for token in together.choices[choice]]
        assert logprobs == pytest.approx([t.logprobs.chosen for t in answer.tokens], abs=2e-4)


def test_prompt_logprobs_equal_transformers_across_chunks(engine, tiny_reference):
    prompts = random_prompts([45, 1, 2])
    answers = engine.run(*(request(prompt, 3, prompt_logprobs=2) for prompt in prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        tiny_reference.assert_greedy(prompt, answer.ids)
        found = {at: each for r in answer.readings for at, each in enumerate(r.logprobs, r.start)}
        assert list(found) == list(range(1, len(prompt)))
        for at, logprobs in found.items():
            truth = tiny_reference.logprobs(prompt[:1], prompt[1:])[at - 1]
            assert logprobs.chosen == pytest.approx(truth[prompt[at]].item(), abs=2e-4)
            assert list(logprobs.top_ids) == truth.topk(2).indices.tolist()


@pytest.mark.parametrize("pooling", PoolingType)
def test_embeddings_equal_transformers_across_chunks(engine, tiny_reference, pooling):
    prompts = random_prompts([45, 1, 7])
    answers = engine.run(*(request(prompt, 1, pooling=pooling) for prompt in prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.inference_mode():
            [hidden] = tiny_reference.model.model(torch.tensor([prompt])).last_hidden_state
        truth = hidden.mean(0) if pooling is PoolingType.MEAN else hidden[-1]
        assert answer.readings[-1].embedding == pytest.approx(truth.tolist(), abs=2e-4)
