"""A NaN anywhere in a model fails the requests that it reaches, and no others."""

import shutil

import pytest
import torch

from baton.checkpoint.config import ModelConfig
from baton.core.kv import KVLayout
from baton.core.node import Limits
from baton.core.request import BadWord, PoolingType, TokenBias
from baton.core.settings import LoadFormat
from baton.core.speculation import SpeculativeConfig
from baton.engine.speculation.speculator import Speculator
from baton.kernels.kv_layout import KVCache
from baton.models.loader import load_model
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.model_runner import ModelRunner
from baton.worker.warm_up import dummy_step
from tests.support.damage import write_nan
from tests.support.engine import DEVICES, Engine, request
from tests.support.fakes import scripted_speculator
from tests.support.fp8_weights import write_fp8_checkpoint
from tests.support.predictors import write_predicting
from tests.support.reference import random_prompts

pytestmark = pytest.mark.model

POISON = 200  # the token whose embedding is NaN
[PROMPT] = random_prompts([45], vocab_size=POISON)


@pytest.fixture(scope="module", params=DEVICES)
def engine(request, tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("poisoned") / "model")
    folder = write_nan(folder, "model.embed_tokens.weight", POISON)
    engine = Engine(folder, device=request.param, max_drafts=4)
    if request.param == "cpu":
        engine.runner.use_cpu_graphs()
    return engine


def has_failed(answer):
    return "non-finite" in (answer.failure or "")


@pytest.mark.parametrize(
    "params",
    [
        {"top_logprobs": None},
        {"temperature": 1.0, "top_logprobs": 3, "processed_logprobs": True},
        {"repetition_penalty": 1.5, "presence_penalty": 1.0},
        {"temperature": 1.0, "choices": (0, 1, 2)},
        {"prompt_logprobs": 1},
        {"pooling": PoolingType.MEAN, "max_tokens": 1},
    ],
    ids=["plain", "logprobs", "rules", "choices", "prompt-logprobs", "embedding"],
)
def test_a_request_that_meets_a_nan_fails_alone_and_caches_nothing(engine, tiny_reference, params):
    cache, other = engine.cache(host_blocks=16), [7, 8, 9]
    neighbour, poisoned = engine.run(
        request(other, 4, repetition_penalty=1.000001),
        request([*PROMPT, POISON, 1, 2], **params),
        cache=cache,
    )
    assert has_failed(poisoned)
    assert not poisoned.choices
    assert all(each.chosen < 0 for reading in poisoned.readings for each in reading.logprobs)
    assert not any(reading.embedding for reading in poisoned.readings)
    assert len(neighbour.ids) == 4
    tiny_reference.assert_greedy(other, neighbour.ids)
    assert cache.snapshot().added == ()
    assert cache.pool.counts().free == 64

    [later] = engine.run(request(PROMPT[:43]), cache=cache)  # in blocks that still hold NaN
    assert len(later.ids) == 10
    assert engine.stats.hit_tokens == 0
    tiny_reference.assert_greedy(PROMPT[:43], later.ids)


def test_a_failure_takes_its_prefix_out_of_the_host_tier_too(engine):
    cache = engine.cache(blocks=8, host_blocks=16)
    for prompt in (PROMPT[:33], PROMPT[::-1] + PROMPT[:16]):  # the second evicts the first
        engine.run(request(prompt, 1), cache=cache)
    [poisoned] = engine.run(request([*PROMPT[:32], POISON]), cache=cache)
    assert has_failed(poisoned)
    assert engine.stats.host_hit_tokens == 32
    engine.run(request(PROMPT[:33], 1), cache=cache)
    assert (engine.stats.hit_tokens, engine.stats.host_hit_tokens) == (0, 32)


def test_the_token_that_is_computed_past_a_stop_fails_nothing_and_is_not_cached(engine):
    cache, forced = engine.cache(), (TokenBias(POISON, 100.0),)
    stopping = request(PROMPT[:7], biases=forced, stop_token_ids=(POISON,))
    [answer] = engine.run(stopping, cache=cache)
    assert answer.ids == [POISON]
    assert answer.failure is None
    assert cache.snapshot().added == ()


@pytest.mark.parametrize("params", [{}, {"frequency_penalty": 0.5}], ids=["plain", "penalty"])
def test_a_draft_fails_its_request_only_if_it_is_sampled(engine, params):
    def guessing():
        return scripted_speculator(lambda _: [POISON] * 64)

    [wanted] = engine.run(request(PROMPT, **params))
    [rejected] = engine.run(request(PROMPT, **params), cache=engine.cache(), speculator=guessing())
    assert engine.stats.drafted_tokens
    assert (rejected.failure, rejected.ids) == (None, wanted.ids)

    likes = (TokenBias(POISON, 50.0), TokenBias(5, 100.0))
    later = request([1], biases=likes, bad_words=(BadWord((5, 5, 5)),), **params)
    [accepted] = engine.run(later, speculator=guessing())
    assert engine.stats.drafted_tokens
    assert has_failed(accepted)
    assert accepted.ids == [5, 5, POISON]


@pytest.mark.parametrize("device", DEVICES)
def test_a_mask_does_not_hide_a_nan_logit(tiny_model, tmp_path, device):
    folder = write_nan(
        shutil.copytree(tiny_model, tmp_path / "model"), "lm_head.weight", (POISON, 0)
    )
    [answer] = Engine(folder, device=device).run(request([1, 2], grammar='start: "abc"'))
    assert has_failed(answer)
    assert not answer.choices


@pytest.mark.parametrize("device", DEVICES)
def test_a_prediction_layer_with_a_nan_changes_no_answer(tmp_path, device):
    folder = write_predicting(tmp_path, "ernie4_5_moe")
    write_nan(folder, "model.mtp_linear_proj.0.weight", (0, 0))
    engine = Engine(folder, device=device, with_mtp=True)
    speculator = Speculator(SpeculativeConfig.parse('{"method": "mtp"}'), 16)
    [drafted] = engine.run(request(PROMPT), speculator=speculator)
    assert engine.stats.drafted_tokens
    assert drafted.ids == engine.run(request(PROMPT))[0].ids


def broken_spans(folder, device, dtype, fp8_cache, name=None):
    """Runs a prompt, with a NaN as one element of the weight `name`."""
    config = ModelConfig.read(folder)
    model = load_model(config, LoadFormat.AUTO, 32, dtype, torch.device(device))
    if name:
        model.get_parameter(name).view(-1)[-1] = torch.nan
    plain = KVLayout.of(model.kv_spec.cache_specs, 8, str(dtype)[6:], dtype.itemsize)
    layout = plain.in_fp8() if fp8_cache else plain
    cache = KVCache(torch.zeros(layout.block_bytes(), dtype=torch.uint8, device=device), layout)
    runner = ModelRunner(model, cache, Limits(32, 1, 8, config.vocab_size), GrammarCompiler(config))
    return runner.launch(dummy_step(layout, [5])).result().non_finite


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_no_kernel_turns_a_nan_into_a_number(tiny_model, device, dtype, fp8_cache):
    assert not broken_spans(tiny_model, device, dtype, fp8_cache)
    for name in (
        "layers.0.input_layernorm.weight",
        "layers.1.self_attn.qkv_proj.weight",
        "layers.2.self_attn.o_proj.weight",
        "layers.2.mlp.gate_up_proj.weight",
        "lm_head.weight",
    ):
        assert broken_spans(tiny_model, device, dtype, fp8_cache, name) == {0}, name


def test_one_key_of_nan_is_not_passed_over(tiny_model):
    engine = Engine(tiny_model)
    cache = engine.cache()
    engine.run(request(PROMPT, 1), cache=cache)
    engine.kv[1][0, 0, 0, 3, 0] = torch.nan  # a key of the first block
    short, long = (request(PROMPT[:8] + rest, 1) for rest in ([1], PROMPT[20:36]))
    assert all(map(has_failed, engine.run(short, long, cache=cache)))
    assert engine.run(short, cache=cache)[0].failure is None


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_byte_among_fp8_weights_fails_the_request(tiny_model, tmp_path, device):
    folder, _ = write_fp8_checkpoint(
        shutil.copytree(tiny_model, tmp_path / "model"), "compressed-channel"
    )
    write_nan(folder, "model.layers.1.mlp.up_proj.weight", (3, 5), "first.safetensors")
    assert broken_spans(folder, device, torch.bfloat16, fp8_cache=False) == {0}
