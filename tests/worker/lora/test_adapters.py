"""Adapters in a real runner, against PEFT's merged models. tests/weights/ has every family."""

from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load, save

from baton.core.request import PoolingType
from baton.kernels.attention.cpu_backend import CpuBackend
from baton.kernels.attention.torch_backend import TorchBackend
from baton.worker import shared_prefixes
from baton.worker.warm_up import warm_up
from tests.support.adapters import AdaptedEngine, AdaptedRow, adapted_request, read_adapter
from tests.support.engine import DEVICES
from tests.support.fakes import scripted_speculator
from tests.support.graphs import graphs_on
from tests.support.groups import on_each_rank
from tests.support.reference import random_prompts

pytestmark = pytest.mark.model

PROMPTS = random_prompts([2, 29])


@pytest.mark.parametrize("device", DEVICES)
def test_a_mixed_batch_from_graphs_and_then_the_base_from_graphs_without_lora(tuned, device):
    engine = AdaptedEngine(tuned.base, tuned.adapters, device=device)
    with graphs_on(engine):
        warm_up(engine.runner, engine._layout, engine._limits)
        engine.check(PROMPTS, tuned.references, late=1)
        assert {shape.variant for shape, _ in engine.step_inputs} == {1}
        engine.check(PROMPTS, tuned.references[:1])
        assert {shape.variant for shape, _ in engine.step_inputs} == {0}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["deepseek", "gpt-oss"])
def test_experts_and_latent_attention_from_cuda_graphs(name, tmp_path):
    row = AdaptedRow(name, tmp_path)
    row.engine(device="cuda").check(PROMPTS, row.references, late=1)


@pytest.mark.parametrize("device", DEVICES)
def test_choices_that_share_a_prefix_in_attention(tuned, device, monkeypatch):
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES", 1024)
    for backend in (CpuBackend, TorchBackend):
        monkeypatch.setattr(backend, "uses_shared_prefixes", True)
    engine = AdaptedEngine(tuned.base, tuned.adapters, device=device, max_len=320, budget=160)
    [prompt] = random_prompts([270])
    with graphs_on(engine):
        [answer] = engine.run(adapted_request(prompt, 0, 3, choices=(0, 1, 2, 3)))
    assert any(shape.shares_prefixes and shape.is_decode_only for shape, _ in engine.step_inputs)
    for tokens in answer.choices.values():
        tuned.references[1].assert_scores(prompt, tokens)


def test_cpu_graphs_follow_the_slots_of_each_step(tuned):
    engine = AdaptedEngine(tuned.base, tuned.adapters)
    engine.runner.use_cpu_graphs()
    for index in 0, -1, 1:
        [answer] = engine.run(adapted_request(PROMPTS[0], index, 4))
        tuned.references[index + 1].assert_scores(PROMPTS[0], answer.tokens)
    assert all(engine.runner._forward._graphs.values())


def test_ranks_add_no_collective(tuned):
    def count_collectives(group):
        engine, spy = AdaptedEngine(tuned.base, tuned.adapters, group=group), Mock()
        for name in "all_reduce", "all_gather", "broadcast":
            spy.attach_mock(Mock(wraps=getattr(group, name)), name)
            setattr(group, name, getattr(spy, name))
        for index in -1, 0:
            [answer] = engine.run(adapted_request(PROMPTS[1], index, 3))
            tuned.references[index + 1].assert_scores(PROMPTS[1], answer.tokens)
        return [(name, x.shape) for name, [x], _ in spy.mock_calls]

    for calls in on_each_rank(2, count_collectives):
        assert calls[: len(calls) // 2] == calls[len(calls) // 2 :] != []


def test_drafts_are_verified_with_the_adapter(tuned):
    engine = AdaptedEngine(tuned.base, tuned.adapters, max_drafts=3)
    answers = engine.check(PROMPTS[:1], tuned.references, 12)

    def guess(asked):
        answer = answers[int(asked.adapter.name) + 1 if asked.adapter else 0]
        return [
            token ^ (at % 5 == 0) for at, token in enumerate([*PROMPTS[0], *answer.ids, 0, 0, 0])
        ]

    engine.check(PROMPTS[:1], tuned.references, 12, speculator=scripted_speculator(guess, 3))
    assert {len(tokens) - 1 for _, result in engine.history for tokens in result.tokens} >= {0, 3}


@pytest.mark.parametrize("device", DEVICES)
def test_prompt_logprobs_and_embeddings(tuned, device):
    engine, [prompt] = (
        AdaptedEngine(tuned.base, tuned.adapters, device=device, budget=200),
        random_prompts([150]),
    )
    *scored, pooled = engine.run(
        *(adapted_request(prompt, index, 1, prompt_logprobs=0) for index in (-1, 0)),
        adapted_request(prompt, 1, 1, pooling=PoolingType.MEAN),
    )
    for answer, reference in zip(scored, tuned.references, strict=False):
        found = [each.chosen for reading in answer.readings for each in reading.logprobs]
        truth = reference.logprobs(prompt[:1], prompt[1:])[range(149), prompt[1:]]
        assert found == pytest.approx(truth.tolist(), abs=2e-4)
        reference.assert_scores(prompt, answer.tokens)
    [hidden] = tuned.references[2].model.model(torch.tensor([prompt])).last_hidden_state
    assert pooled.readings[-1].embedding == pytest.approx(hidden.mean(0).tolist(), abs=2e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_reaches_neither_its_batch_nor_the_slot_s_next_adapter(tuned, device):
    engine = AdaptedEngine(tuned.base, tuned.adapters, slots=1, device=device)
    config, weights = read_adapter(tuned.adapters[0])
    huge = {name: each * 1e30 for name, each in load(weights).items() if ".lora_" in name}
    engine.add(2, config, save(huge))
    for index in 2, 1, 0:
        plain, adapted = engine.run(*(adapted_request(PROMPTS[1], each, 3) for each in (-1, index)))
        tuned.references[0].assert_scores(PROMPTS[1], plain.tokens)
        if index == 2:
            assert any(result.non_finite for _, result in engine.history)
        else:
            tuned.references[index + 1].assert_scores(PROMPTS[1], adapted.tokens)


def test_a_head_that_an_update_unties_keeps_its_adapters(tuned):
    engine = AdaptedEngine(tuned.base, tuned.adapters)
    engine.model.untie_head()
    engine.check(PROMPTS[:1], tuned.references, 2)
