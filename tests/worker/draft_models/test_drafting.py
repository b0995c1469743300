"""Draft models through a real runner and scheduler, on a pool that starts full of NaN."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from baton.core.settings import LoadFormat
from baton.engine.speculation.speculator import Speculator
from baton.worker.warm_up import warm_up
from tests.support.checkpoints import write_random
from tests.support.draft_models import METHODS, Eagle3Reference, write_eagle3
from tests.support.engine import DEVICES, Engine, assert_same, request, run_on_ranks
from tests.support.fakes import AlwaysDraft
from tests.support.graphs import graphs_on
from tests.support.reference import TIE, random_prompts

pytestmark = pytest.mark.model

# At which most drafts are accepted. The tiny EAGLE-3 model is random, so there the noise decides.
TEMPERATURES = {"draft_model": 1.0, "eagle3": 50.0}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=METHODS)
def draft(request, drafts):
    return request.param, drafts[request.param]


@pytest.fixture(scope="module")
def engine(target, draft, device):
    return Engine(target, device=device, draft=draft)


@pytest.fixture(scope="module")
def plain(target, device):
    return Engine(target, device=device)


@pytest.fixture(scope="module")
def reference(target, draft):
    method, folder = draft
    return METHODS[method][1](folder, target)


def run(engine, *requests, **options):
    speculator = Speculator(engine.speculation, 64, AlwaysDraft())
    return engine.run(*requests, speculator=speculator, **options)


def assert_drafts(engine, reference, row, tokens, resumed_at=0):
    spans = [each for each in engine.drafts_of(row) if each[0] <= len(tokens)]
    for start, drafts in spans:
        logits = reference.logits(tokens[:start], drafts, resumed_at)
        assert (logits.max(1).values - logits[range(len(drafts)), drafts]).max() < TIE, start
    assert spans


def assert_drafts_pay(stats):
    assert stats.accepted_tokens > 0.3 * stats.drafted_tokens > 0


def test_every_draft_is_the_references_in_graphs_and_the_hook_hears_each_layer(
    engine, plain, reference
):
    prompts, heard = random_prompts([2, 21, 33]), []
    wanted = [request(prompt, 14) for prompt in prompts]
    hook = SimpleNamespace(started=lambda: None, written=heard.append)
    with graphs_on(engine):
        answers = run(engine, *wanted, late=1)
        assert_same(answers, plain.run(*wanted))
        for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            assert_drafts(engine, reference, row, prompt + answer.ids)
        with patch.object(engine.runner, "launch", partial(engine.runner.launch, hook=hook)):
            run(engine, request(prompts[0], 6))
    assert heard == [*range(4 + engine.model.draft_model.kv_spec.layers)] * len(engine.history)


def test_its_kv_is_cached_and_swapped_with_the_models(engine, reference):
    [prompt, other], cache = random_prompts([25, 60]), engine.cache(blocks=8, host_blocks=16)
    for each in (prompt, other):  # the second evicts the first
        run(engine, request(each, 1), cache=cache)
    [answer] = run(engine, request(prompt, 12), cache=cache)
    assert engine.stats.host_hit_tokens == 24
    assert_drafts(engine, reference, 0, prompt + answer.ids, resumed_at=24)


def test_choices_are_sampled_with_the_noise_of_their_drafts(engine, plain, draft):
    temperature = TEMPERATURES[draft[0]]
    wanted = request(random_prompts([39])[0], 30, choices=(0, 1), temperature=temperature, seed=3)
    assert_same(run(engine, wanted), plain.run(wanted))
    assert_drafts_pay(engine.stats)


def test_it_drafts_from_8_bit_kv(target, draft, device):
    engine = Engine(target, device=device, fp8=True, draft=draft)
    run(engine, request(random_prompts([40])[0], 40, temperature=TEMPERATURES[draft[0]]))
    assert_drafts_pay(engine.stats)


def test_it_runs_with_random_weights_and_cpu_graphs(target, draft):
    engine = Engine(target, load_format=LoadFormat.DUMMY, draft=draft)
    wanted = request([1, 2, 3], 8)
    expected = engine.run(wanted)
    engine.runner.use_cpu_graphs()
    assert_same(run(engine, wanted), expected)
    assert engine.stats.drafted_tokens


def test_each_rank_has_the_whole_draft_model(target, draft, device, plain, reference):
    [prompt] = random_prompts([30])
    wanted = request(prompt, 16), request(prompt[:5], 16, temperature=TEMPERATURES[draft[0]])
    (answers, first), stats = run_on_ranks(
        2,
        lambda group: Engine(target, device=device, group=group, draft=draft),
        lambda first: (run(first, *wanted), first),
    )
    assert_same(answers, plain.run(*wanted))
    assert_drafts(first, reference, 0, prompt + answers[0].ids)
    assert stats.accepted_tokens > 5


@pytest.mark.parametrize("as_speculators", [False, True], ids=["eagle", "speculators"])
def test_eagle3_reads_the_layers_that_each_format_means(tmp_path, device, as_speculators):
    deep = write_random(tmp_path / "deep", num_hidden_layers=8)
    folder = write_eagle3(tmp_path, deep, as_speculators)
    engine, [prompt] = Engine(deep, device=device, draft=("eagle3", folder)), random_prompts([25])
    [answer] = run(engine, request(prompt, 8))
    assert_drafts(engine, Eagle3Reference(folder, deep), 0, prompt + answer.ids)


def test_the_warm_up_drafts_for_one_sequence_and_for_many(engine):
    engine.step_inputs.clear()
    warm_up(engine.runner, engine._layout, engine._limits)
    assert [shape.tokens for shape, _ in engine.step_inputs if shape.max_drafts] == [2, 4, 16]
