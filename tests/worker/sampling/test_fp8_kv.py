"""A whole engine with fp8 KV, against transformers with its keys and values rounded."""

import pytest

from tests.support.engine import DEVICES, Engine, request
from tests.support.fp8_kv import Fp8KVReference
from tests.support.reference import random_prompts

pytestmark = pytest.mark.model


@pytest.mark.parametrize("device", DEVICES)
def test_chunks_both_tiers_and_forks_give_the_rounded_answer(tiny_model, device):
    engine, reference = Engine(tiny_model, device=device, fp8=True), Fp8KVReference(tiny_model)
    cache = engine.cache(blocks=18, host_blocks=64)
    prompt, crowd = random_prompts([70, 130])
    for tokens, choices in ((prompt, (0,)), (prompt, (0, 1)), (crowd, (0,)), (prompt, (0,))):
        [answer] = engine.run(request(tokens, choices=choices), cache=cache)
        for choice in choices:
            ids, logprobs = zip(
                *((t.id, t.logprobs.chosen) for t in answer.choices[choice]), strict=True
            )
            reference.assert_near(tokens, ids, logprobs)
    assert (engine.stats.hit_tokens, engine.stats.host_hit_tokens) == (64, 64)
