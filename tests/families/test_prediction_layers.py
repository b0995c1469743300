"""The MTP layers of the recurrent families, against a reference made of transformers' layers."""

import pytest

from baton.core.speculation import SpeculativeConfig
from baton.engine.speculation.speculator import Speculator
from tests.support.engine import Engine, assert_same, request, run_on_ranks
from tests.support.fakes import AlwaysDraft
from tests.support.graphs import graphs_on
from tests.support.predictors import HYBRID_OPTIONS, HybridPredictor
from tests.support.reference import TIE, Reference, random_prompts

pytestmark = [pytest.mark.model, pytest.mark.families]

PROMPTS = random_prompts([1, 21, 53])
FAMILIES = [
    pytest.param(name, marks=[] if name == "qwen3_5_moe_text" else [pytest.mark.hybrids])
    for name in HYBRID_OPTIONS
]


def run(engine):
    config = SpeculativeConfig(method="mtp", num_speculative_tokens=3)
    requests = (request(prompt, 24) for prompt in PROMPTS)
    return engine.run(*requests, speculator=Speculator(config, 64, AlwaysDraft()))


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_are_the_references_and_leave_the_states_right(tmp_path, family):
    predictor = HybridPredictor(tmp_path, family)
    engine, reference = Engine(tmp_path, with_mtp=True), Reference(tmp_path)
    with graphs_on(engine):
        answers = run(engine)
    assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens
    for row, (prompt, answer) in enumerate(zip(PROMPTS, answers, strict=True)):
        reference.assert_scores(prompt, answer.tokens)
        for start, drafts in list(engine.drafts_of(row))[::2]:
            logits = predictor.logits((prompt + answer.ids)[:start], drafts)
            assert (logits.max(1).values - logits[range(len(drafts)), drafts]).max() < TIE

    divided, stats = run_on_ranks(2, lambda g: Engine(tmp_path, group=g, with_mtp=True), run)
    assert_same(divided, answers)
    assert stats.accepted_tokens == engine.stats.accepted_tokens
    assert_same(Engine(tmp_path).run(request(PROMPTS[1], 24)), answers[1:2])
