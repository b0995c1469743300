"""N-gram drafts through a real runner."""

import pytest

from baton.core.request import TokenBias
from baton.core.speculation import SpeculativeConfig
from baton.engine.speculation.speculator import Speculator
from tests.support.engine import request

pytestmark = pytest.mark.model


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_tokens_and_logprobs_are_the_same_with_drafts(engine, temperature):
    narrow = TokenBias(5, 30.0), TokenBias(6, 28.0)  # so that the answer often repeats itself
    wanted = request([5, 6, 5, 5, 6], 120, temperature=temperature, top_logprobs=2, biases=narrow)
    [plain] = engine.run(wanted)
    [drafted] = engine.run(wanted, speculator=Speculator(SpeculativeConfig(method="ngram"), 16))
    assert engine.stats.accepted_tokens > 10
    assert drafted.ids == plain.ids
    logprobs = [token.logprobs.chosen for token in plain.tokens]
    assert [token.logprobs.chosen for token in drafted.tokens] == pytest.approx(logprobs, abs=2e-4)
