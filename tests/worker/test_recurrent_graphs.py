"""A recurrent model's steps from graphs, with drafts, against plain steps without any."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from baton.worker.warm_up import warm_up
from tests.support.engine import DEVICES, Engine, assert_same, request
from tests.support.fakes import scripted_speculator
from tests.support.graphs import graphs_on
from tests.support.reference import random_prompts
from tests.support.variants import write_variant

pytestmark = pytest.mark.model

PROMPTS = random_prompts([3, 9, 45])
LONGER = [pytest.param(name, marks=pytest.mark.hybrids) for name in ("granite4", "nemotron-h")]


@pytest.fixture(scope="module", params=["qwen3.5", *LONGER])
def folder(request, tmp_path_factory):
    return write_variant(tmp_path_factory.mktemp("model"), request.param)


def check_drafts(folder, engine, graphs):
    """Every fifth draft is wrong, and the last prompt joins while the others decode."""
    requests = [request(prompt, 20) for prompt in PROMPTS]
    expected = Engine(folder).run(*requests)
    texts = {len(p): [*p, *each.ids, 0, 0, 0] for p, each in zip(PROMPTS, expected, strict=True)}

    def guess(asked):
        return [token ^ (at % 5 == 0) for at, token in enumerate(texts[len(asked.token_ids)])]

    with graphs:
        assert_same(
            engine.run(*requests, speculator=scripted_speculator(guess, 3), late=1), expected
        )
    assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens


@pytest.mark.parametrize("device", DEVICES)
def test_cuda_graphs_take_chunks_decodes_and_drafts_after_a_warm_up(folder, device):
    engine = Engine(folder, device=device, max_drafts=3)
    warm_up(engine.runner, engine._layout, engine._limits)
    check_drafts(folder, engine, graphs_on(engine))


def test_cpu_graphs_replay_decodes_and_drafts(tmp_path):
    folder = write_variant(tmp_path, "qwen3.5")
    engine = Engine(folder, max_drafts=3)
    engine.model.forward = forward = Mock(wraps=engine.model.forward)
    engine.runner.use_cpu_graphs()
    check_drafts(folder, engine, nullcontext())
    sizes = [shape.tokens for shape, _ in engine.step_inputs if shape.samples_every_token]
    assert forward.call_count == len(engine.history) - len(sizes) + len(set(sizes))
