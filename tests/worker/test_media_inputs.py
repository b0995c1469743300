"""M-RoPE, inner features, token types and bidirectional images, with each feature of the runner."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from baton.core.errors import BatonError
from baton.core.packed_ids import pack
from baton.engine.speculation.speculator import Speculator
from baton.worker.warm_up import dummy_step, warm_up, with_tile
from tests.support.checkpoints import write_random
from tests.support.engine import DEVICES, Engine
from tests.support.fakes import AlwaysDraft, scripted_speculator
from tests.support.graphs import graphs_on
from tests.support.multimodal import noise
from tests.support.streams import Frontend
from tests.support.towers import Asker, TowerReference, write_tower

pytestmark = pytest.mark.model

WIDE, TALL = noise(1, 64, 32), noise(2, 24, 40)  # 32 and 15 tokens, or 16 each for Gemma
PROMPTS = ["See ", WIDE], ["only text"], [TALL, " and ", noise(3), "?"]
FAMILIES = ["qwen3-vl", "gemma3-vision"]
FAMILIES += [pytest.param(name, marks=pytest.mark.hybrids) for name in ("ernie-vl", "qwen3.5")]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return write_tower(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def ask(folder):
    return Asker(Frontend(folder), TowerReference(folder))


@pytest.fixture(scope="module", params=DEVICES)
def engine(request, folder):
    return Engine(folder, device=request.param, max_drafts=3, encoder_budget=6)


def test_large_images_are_encoded_in_parts_while_another_sequence_decodes(engine, ask):
    ask(engine, ["only text"], ["See ", noise(4, 64, 32)], max_tokens=12, late=1)
    steps = [step for step, _ in engine.history if step.encoder_tasks]
    assert len(steps) >= 3
    assert [step.encoder_tasks[0].pixels is not None for step in steps].count(True) == 1
    assert all(step.spans[0].size == 1 for step in steps)


def test_a_hit_may_end_inside_an_image(engine, ask):
    cache, parts = engine.cache(), ["Look here", WIDE]
    for _ in range(2):
        ask(engine, parts, cache=cache)
    [tile] = ask.request(engine, parts).media[0].tiles
    assert tile.start < engine.stats.hit_tokens < tile.end


def test_a_replay_goes_on_from_cached_blocks_without_the_file(engine, ask):
    if engine.model.recurrent_layers:
        pytest.skip("no state is saved in the middle of an answer")
    cache, parts = engine.cache(), PROMPTS[0]
    [answer], first = ask(engine, parts, max_tokens=16, cache=cache), ask.request(engine, parts, 16)
    engine.files.clear()
    replay = replace(first, token_ids=pack([*first.token_ids, *answer.ids[:12]]))
    assert engine.run(replay, cache=cache)[0].ids == answer.ids[12:]


def test_graphs_take_images_and_then_drafts_whose_acceptance_shifts_the_next_step(engine, ask):
    requests = [ask.request(engine, parts, 12) for parts in PROMPTS]
    answers = zip(requests, engine.run(*requests), strict=True)
    known = {tuple(each.token_ids): [*each.token_ids, *answer.ids] for each, answer in answers}

    def guess(request):
        return [token ^ (at % 5 == 0) for at, token in enumerate(known[tuple(request.token_ids)])]

    hook = SimpleNamespace(started=lambda: None, written=lambda layer: None)
    with graphs_on(engine):
        for launch in engine.runner.launch, partial(engine.runner.launch, hook=hook):
            with patch.object(engine.runner, "launch", launch):
                ask(engine, *PROMPTS, max_tokens=12, speculator=scripted_speculator(guess, 3))
            assert engine.stats.accepted_tokens > 10
    steps = zip(engine.history, engine.step_inputs, strict=True)
    padded = [
        shape.tokens in (16, 20) and not shape.looks_ahead
        for (step, _), (shape, _) in steps
        if step.encoder_inputs
    ]
    assert set(padded) == {not engine.model.processor.is_bidirectional}


def test_cpu_graphs_replay_with_each_steps_positions(folder, ask):
    engine = Engine(folder)
    engine.runner.use_cpu_graphs()
    ask(engine, *PROMPTS, max_tokens=10)


def test_a_draft_model_has_its_own_rope_and_no_features(folder, ask, tmp_path):
    draft = write_random(tmp_path, hidden_size=32, head_dim=8, num_hidden_layers=2)
    (draft / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    engine = Engine(folder, draft=("draft_model", draft))
    ask(engine, PROMPTS[0], speculator=Speculator(engine.speculation, 64, AlwaysDraft()))
    assert engine.stats.drafted_tokens


def test_the_warm_up_runs_a_step_with_features(folder):
    engine = Engine(folder, max_len=64)
    warm_up(engine.runner, engine._layout, replace(engine._limits, max_tile_tokens=16))
    engine.runner.launch(with_tile(dummy_step(engine._layout, [3] * 6))).result()  # as in a profile
    shapes = [shape for shape, _ in engine.step_inputs if shape.chunks is None]
    assert [shape.looks_ahead for shape in shapes] == [engine.model.processor.is_bidirectional] * 2


def test_a_token_budget_below_a_bidirectional_image_is_refused(tmp_path):
    with pytest.raises(BatonError, match="is 15, but this model computes an image's 16 tokens"):
        Engine(write_tower(tmp_path, "gemma3-vision"), budget=15)
