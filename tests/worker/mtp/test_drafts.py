"""MTP drafts through a real runner and scheduler, on a pool that starts full of NaN."""

from functools import lru_cache, partial
from types import SimpleNamespace

import pytest
import torch
from llguidance import LLMatcher

from baton.core.request import TokenBias
from baton.core.settings import Quantization
from baton.core.speculation import MAX_DRAFTS, SpeculativeConfig
from baton.engine.speculation.device import DeviceDrafter
from baton.engine.speculation.policy import SpeculationPolicy
from baton.engine.speculation.speculator import Speculator
from tests.support.engine import DEVICES, Engine, assert_same, request, run_on_ranks
from tests.support.fakes import AlwaysDraft
from tests.support.fp8_weights import write_fp8_checkpoint
from tests.support.graphs import graphs_on
from tests.support.predictors import OPTIONS, PredictorReference, write_predicting
from tests.support.reference import TIE, random_prompts

pytestmark = pytest.mark.model

ERNIE = "ernie4_5_moe"
each_family = pytest.mark.parametrize("family", OPTIONS, indirect=True)


def mtp(drafts=3, policy=SpeculationPolicy):
    return Speculator(SpeculativeConfig(method="mtp", num_speculative_tokens=drafts), 64, policy())


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def family(request):
    return getattr(request, "param", ERNIE)


@pytest.fixture(scope="module")
def engines(folders):
    """Builds each kind of engine once. A test that changes its engine builds its own."""
    return lru_cache(
        lambda family, device, with_mtp: Engine(folders[family], device=device, with_mtp=with_mtp)
    )


@pytest.fixture
def engine(engines, family, device):
    return engines(family, device, with_mtp=True)


@pytest.fixture
def plain(engines, family, device):
    return engines(family, device, with_mtp=False)


@pytest.fixture(scope="module")
def reference(folders, family):
    return PredictorReference(folders[family], family)


def assert_drafts(engine, reference, row, tokens, resumed_at=0):
    checked = 0
    for start, drafts in engine.drafts_of(row):
        logits = reference.logits(tokens[:start], drafts, resumed_at)
        assert (logits.max(1).values - logits[range(len(drafts)), drafts]).max() < TIE, start
        checked += len(drafts)
    assert checked


def layers_kv(engine, cache):
    """The prediction layer's, of the full blocks in the order that they were filled."""
    return engine.kv[-1][list(cache.pool.by_hash.values())]


@each_family
def test_every_draft_is_the_references_across_chunks_and_neighbours(engine, reference):
    prompts = random_prompts([1, 21, 53])
    answers = engine.run(*(request(p, 24) for p in prompts), speculator=mtp(3, AlwaysDraft))
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        assert_drafts(engine, reference, row, prompt + answer.ids)
    assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens


def test_drafts_with_fp8_weights_are_those_of_what_they_stand_for(tmp_path, device):
    folder, meant = write_fp8_checkpoint(
        write_predicting(tmp_path / "model", "deepseek_v3"), "at-load"
    )
    engine = Engine(folder, device=device, with_mtp=True, quantization=Quantization.FP8)
    [prompt] = random_prompts([21])
    [answer] = engine.run(request(prompt, 12), speculator=mtp(3, AlwaysDraft))
    assert_drafts(engine, PredictorReference(meant, "deepseek_v3"), 0, prompt + answer.ids)


def test_cached_blocks_and_a_used_row_say_nothing_of_what_followed_them(engine, reference):
    prefix, *endings = random_prompts([16, 9, 9])
    prompt, seen = [*prefix, 7], []
    for ending in endings:
        cache = engine.cache()
        engine.run(request(prefix + ending, 30), cache=cache, speculator=mtp())
        [answer] = engine.run(request(prompt, 16), cache=cache, speculator=mtp(3, AlwaysDraft))
        assert engine.stats.hit_tokens == 16
        assert_drafts(engine, reference, 0, prompt + answer.ids, resumed_at=16)
        seen.append(layers_kv(engine, cache)[[0, 1, -2, -1]])
    torch.testing.assert_close(*seen, atol=1e-4, rtol=0)


def test_the_longest_drafts_leave_nothing_in_the_layers_kv(folders, engine, device):
    wide = Engine(folders[ERNIE], device=device, with_mtp=True, max_drafts=MAX_DRAFTS)
    wanted, caches = request(random_prompts([27])[0], 46), (wide.cache(), engine.cache())
    answers = wide.run(wanted, cache=caches[0], speculator=mtp(MAX_DRAFTS, AlwaysDraft))
    assert_same(answers, engine.run(wanted, cache=caches[1]))
    assert MAX_DRAFTS in {len(drafts) for _, drafts in wide.drafts_of(0)}
    torch.testing.assert_close(*map(layers_kv, (wide, engine), caches), atol=1e-4, rtol=0)


def test_blocks_that_the_same_step_fills_are_not_read_for_drafts(engine, reference):
    [prompt], cache = random_prompts([17]), engine.cache()
    first, second = engine.run(
        *[request(prompt, 12)] * 2, cache=cache, speculator=mtp(3, AlwaysDraft)
    )
    assert engine.stats.hit_tokens == 16
    assert first.ids == second.ids
    assert_drafts(engine, reference, 1, prompt + second.ids, resumed_at=16)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_most_drafts_are_accepted_and_the_answer_is_the_same(engine, plain, temperature):
    wanted = request(random_prompts([60])[0], 80, temperature=temperature, top_p=0.95, seed=3)
    assert_same(engine.run(wanted, speculator=mtp()), plain.run(wanted))
    assert engine.stats.accepted_tokens > 0.6 * engine.stats.drafted_tokens > 30


def test_stops_choices_processors_and_prompt_outputs_are_the_same(engine, plain):
    [prompt] = random_prompts([41])
    [whole] = plain.run(request(prompt, 30))
    for each in (
        *(request(prompt, 30, stop_token_ids=(token,)) for token in whole.ids[8:12]),
        request(prompt, 20, choices=(0, 1), temperature=1.0),
        request(prompt, 20, biases=(TokenBias(5, 2.0),), min_p=0.05, temperature=1.0),
        request(prompt, 20, answer=whole.ids[:7]),
        request(prompt, 20, prompt_logprobs=1),
    ):
        [answer], [wanted] = engine.run(each, speculator=mtp()), plain.run(each)
        assert_same([answer], [wanted])
        assert len(answer.readings) == len(wanted.readings)
        assert engine.stats.accepted_tokens


def test_a_grammars_masks_follow_drafts_that_only_the_device_has(engine, plain):
    no_digits = LLMatcher.grammar_from_regex("[^0-9]*")
    wanted = request(random_prompts([40])[0], 40, grammar=no_digits, presence_penalty=0.2)
    assert_same(engine.run(wanted, speculator=mtp(3, AlwaysDraft)), plain.run(wanted))
    assert engine.stats.accepted_tokens


@pytest.mark.parametrize(("host_blocks", "shares"), [(0, False), (32, False), (0, True)])
def test_drafts_go_on_after_a_preemption(engine, plain, host_blocks, shares):
    first, second = random_prompts([30, 31])
    wanted = request(first, 50), request(second, 50, temperature=1.0, seed=7)
    cache = engine.cache(13, host_blocks, shares)
    assert_same(engine.run(*wanted, cache=cache, speculator=mtp(2)), plain.run(*wanted))
    assert engine.stats.preemptions
    assert bool(engine.stats.host_hit_tokens) == bool(host_blocks)
    assert engine.stats.accepted_tokens > 0.5 * engine.stats.drafted_tokens > 20


@pytest.mark.parametrize("damage", [-1.0, torch.nan])
def test_a_useless_layer_changes_no_token_and_is_soon_tried_only_rarely(
    folders, device, plain, damage
):
    engine = Engine(folders[ERNIE], device=device, with_mtp=True)
    engine.model.mtp_layer.projection.weight.mul_(damage)
    wanted = request([1, 2, 3], 70, temperature=0.3, top_p=0.9)
    assert_same(engine.run(wanted, speculator=mtp(1)), plain.run(wanted))
    assert 0 < engine.stats.drafted_tokens < 16


@pytest.mark.parametrize(("drafted", "backs_off"), [(1, False), (3, False), (16, True)])
def test_one_hit_does_not_pay_for_many_passes_through_the_layer(drafted, backs_off):
    policy = SpeculationPolicy()
    policy.observe(DeviceDrafter(), sequences=1, drafted=drafted, accepted=1)
    assert policy.should_draft() is not backs_off


def test_it_drafts_from_8_bit_kv(folders, device):
    engine = Engine(folders[ERNIE], device=device, fp8=True, with_mtp=True)
    engine.run(request(random_prompts([40])[0], 40), speculator=mtp(1))
    assert engine.stats.accepted_tokens > 10


def test_cpu_graphs_change_no_draft_and_the_hook_hears_each_layer_once(folders):
    engine, wanted = Engine(folders[ERNIE], with_mtp=True), request([4, 5, 6], 20)
    engine.run(wanted, speculator=mtp())
    eager = engine.history
    engine.runner.use_cpu_graphs()
    heard = []
    hook = SimpleNamespace(started=lambda: None, written=heard.append)
    engine.runner.launch = partial(engine.runner.launch, hook=hook)
    engine.run(wanted, speculator=mtp())
    assert engine.history == eager
    assert heard == [0, 1, 2] * len(eager)


@each_family
def test_graphs_change_no_draft(folders, family, device):
    engine = Engine(folders[family], device=device, with_mtp=True)
    wanted = [request(prompt, 12, temperature=0.7) for prompt in random_prompts([2, 5, 7, 30])]

    def run():
        answers = engine.run(*wanted, speculator=mtp(2, AlwaysDraft))
        return answers, [list(engine.drafts_of(row)) for row in range(len(wanted))]

    with graphs_on(engine):
        answers, drafts = run()
    engine.runner.destroy_graphs()
    eager_answers, eager_drafts = run()
    assert_same(answers, eager_answers)
    assert drafts == eager_drafts
    assert all(drafts)
    if device == "cuda":  # as after a wake
        engine.runner.capture_graphs(lazily=True)
        assert run()[1] == drafts


@pytest.mark.parametrize(
    ("family", "size", "expert_parallel"),
    [("deepseek_v3", 2, False), ("deepseek_v3", 2, True), (ERNIE, 2, False), (ERNIE, 4, False)],
    indirect=["family"],
)
def test_ranks_divide_the_layer_and_follow_the_drafts_of_rank_0(
    folders, family, plain, device, size, expert_parallel
):
    wanted = [request(prompt, 16, temperature=1.0) for prompt in random_prompts([30, 33])]

    def make_engine(group):
        engine = Engine(folders[family], device=device, group=group, with_mtp=True)
        ours, first = (
            {name: weight.shape for name, weight in layer.named_parameters()}
            for layer in (engine.model.mtp_layer.layer, engine.model.layers[0])
        )
        assert ours.items() >= first.items()
        return engine

    answers, stats = run_on_ranks(
        size, make_engine, lambda first: first.run(*wanted, speculator=mtp()), expert_parallel
    )
    assert_same(answers, plain.run(*wanted))
    assert stats.accepted_tokens > 0.5 * stats.drafted_tokens > 5
