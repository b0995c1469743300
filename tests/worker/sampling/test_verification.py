"""Drafts through a real runner, against the same requests without them."""

import random
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from llguidance import LLMatcher

from baton.core.request import BadWord, ReasoningConfig, TokenBias
from baton.core.speculation import SpeculativeConfig
from baton.engine.speculation.speculator import Speculator
from baton.kernels.attention.cpu_backend import CpuBackend
from baton.sandbox.process import SandboxProcess
from baton.worker import shared_prefixes
from tests.support.checkpoints import END
from tests.support.engine import Engine, assert_same, request, run_on_ranks
from tests.support.fakes import scripted_speculator
from tests.support.graphs import graphs_on
from tests.support.reference import random_prompts

pytestmark = pytest.mark.model

PROMPTS = random_prompts([27, 16, 7, 30])
PAIRS = LLMatcher.grammar_from_regex("([0-9][a-z]){12}")
LIKES = TokenBias(5, 9.0), TokenBias(6, 8.0), TokenBias(7, 8.0)
HOT = {"temperature": 1.0, "top_p": 0.9, "seed": 3}
CASES = {
    "plain": {"top_logprobs": None},
    "penalties": {"biases": LIKES, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    "bans": {
        "biases": (*LIKES, TokenBias(END, 20.0)),
        "bad_words": (BadWord((5, 5)), BadWord((6, 5, 6))),
        "min_tokens": 18,
        "stop_token_ids": (END,),
    },
    "grammar": {"grammar": PAIRS, "stop_token_ids": (END,), "processed_logprobs": True},
    "reasoning": {
        "grammar": PAIRS,
        "reasoning": ReasoningConfig("<t>", "</t>", is_open=True, max_tokens=6),
    },
    "choices": {"choices": (0, 1), "min_p": 0.05},
}


@pytest.fixture(scope="module")
def device(engine):
    return engine.model.output_embeddings.device.type


@pytest.fixture(scope="module")
def drafting(tiny_model, device):
    return Engine(tiny_model, device=device, max_drafts=3)


def knowing(requests, answers, miss_period=7, drafts=3):
    """Returns a speculator that drafts these answers, but for one token in `miss_period`."""
    guesses = {
        (each.params, *each.token_ids, choice): [*each.token_ids, *(t.id for t in tokens), 0, 0]
        for each, answer in zip(requests, answers, strict=True)
        for choice, tokens in answer.choices.items()
    }

    def guess(asked):
        whole = guesses[asked.params, *asked.token_ids, *asked.choices]
        return [token ^ (at % miss_period == 0) for at, token in enumerate(whole)]

    return scripted_speculator(guess, drafts)


def shifts_after_part_of_the_drafts(engine):
    """Whether a span was launched behind one of which some drafts were accepted, but not all."""
    return any(
        span.row == later.row and 0 < len(tokens) - 1 < later.max_shift
        for (step, result), (following, _) in zip(engine.history, engine.history[1:], strict=False)
        for span, tokens in zip(step.spans, result.tokens, strict=True)
        for later in following.spans
    )


@pytest.mark.parametrize("case", CASES)
def test_tokens_and_logprobs_are_the_same_with_drafts(engine, drafting, case):
    wanted = request(PROMPTS[0], 30, **HOT | CASES[case]), request(PROMPTS[2], 9, top_logprobs=None)
    plain = engine.run(*wanted)
    assert_same(drafting.run(*wanted, speculator=knowing(wanted, plain)), plain)
    assert len([drafts for _, drafts in drafting.drafts_of(0)]) > 3
    assert drafting.stats.accepted_tokens > 10
    assert shifts_after_part_of_the_drafts(drafting)


def test_ngram_drafts_are_accepted_where_an_answer_repeats_itself(engine, drafting):
    wanted = request([5, 6, 5, 5, 6], 40, biases=(TokenBias(5, 30.0), TokenBias(6, 28.0)))
    speculator = Speculator(SpeculativeConfig(method="ngram", num_speculative_tokens=3), 16)
    assert_same(drafting.run(wanted, speculator=speculator), engine.run(wanted))
    assert drafting.stats.accepted_tokens > 10


def test_late_masks_and_preemption_change_no_answer(engine, drafting, monkeypatch):
    options = {"grammar": PAIRS, "frequency_penalty": 0.5, "temperature": 1.0}
    wanted = [request(prompt, 24, seed=n, **options) for n, prompt in enumerate(PROMPTS[1:])]
    plain = engine.run(*wanted)
    draw, has_answered = random.Random(0), SandboxProcess.has_answered
    monkeypatch.setattr(
        SandboxProcess, "has_answered", lambda *a: draw.random() < 0.7 and has_answered(*a)
    )
    cache, speculator = drafting.cache(12), knowing(wanted, plain)
    assert_same(drafting.run(*wanted, cache=cache, speculator=speculator), plain)
    history = drafting.history
    assert any(step.spans[index].drafts for step, result in history for index in result.deferred)
    assert drafting.stats.preemptions
    assert drafting.stats.accepted_tokens


@pytest.mark.parametrize("drafts", [1, 5])
def test_steps_with_drafts_and_those_behind_them_run_from_graphs(
    engine, tiny_model, device, drafts
):
    drafting = Engine(tiny_model, device=device, max_drafts=drafts)
    cases = CASES["plain"], CASES["penalties"], CASES["grammar"]
    wanted = [request(p, 16, **HOT | case) for p, case in zip(PROMPTS, cases, strict=False)]
    plain, heard = engine.run(*wanted), []
    hook = SimpleNamespace(started=lambda: None, written=heard.append)
    runner = drafting.runner
    with graphs_on(drafting), patch.object(runner._buffers, "load", only_for_capture(drafting)):
        for launch in (runner.launch, partial(runner.launch, hook=hook)):
            with patch.object(runner, "launch", launch):  # monkeypatch would leave a cycle behind
                speculator = knowing(wanted, plain, drafts=drafts)
                assert_same(drafting.run(*wanted, speculator=speculator), plain)
    assert heard == [0, 1, 2] * len(drafting.history)
    tiles = {shape.short_span_len for shape, _ in drafting.step_inputs if shape.max_drafts}
    assert tiles == {2 if drafts == 1 else 8}
    assert drafting.stats.accepted_tokens > 10


def only_for_capture(engine):
    """Returns a `load` that fails the test if a step runs without a graph."""
    load = engine.runner._buffers.load

    def checked(step, *rest):
        assert not step.spans
        return load(step, *rest)

    return checked


def test_a_chunk_may_share_a_graph_with_a_span_that_shifts(engine, drafting):
    wanted = request(PROMPTS[2], 20, **HOT), request(PROMPTS[0], 4, **HOT)
    plain = engine.run(*wanted)
    with graphs_on(drafting):
        answers = drafting.run(*wanted, speculator=knowing(wanted, plain), late=1)
    assert_same(answers, plain)
    steps = [step for step, _ in drafting.history if not step.has_drafts]
    assert any(step.spans[0].max_shift and step.spans[-1].size > 1 for step in steps)


def test_spans_with_drafts_share_their_prefix(tiny_model, device, monkeypatch):
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES", 1)
    monkeypatch.setattr(CpuBackend, "uses_shared_prefixes", True)
    drafting = Engine(tiny_model, device=device, max_drafts=3, budget=300, max_len=300)
    wanted = [request(random_prompts([261])[0], 12, choices=(0, 1, 2, 3), **HOT)]
    plain = drafting.run(*wanted)
    with graphs_on(drafting):
        assert_same(drafting.run(*wanted, speculator=knowing(wanted, plain)), plain)
    assert any(shape.max_drafts and shape.shares_prefixes for shape, _ in drafting.step_inputs)


def test_other_ranks_follow_what_rank_0_accepts(engine, tiny_model, device):
    wanted = request(PROMPTS[0], 20, **HOT), request(PROMPTS[1], 20, **HOT | CASES["penalties"])
    plain = engine.run(*wanted)
    answers, stats = run_on_ranks(
        2,
        lambda group: Engine(tiny_model, device=device, group=group, max_drafts=3),
        lambda first: first.run(*wanted, speculator=knowing(wanted, plain)),
    )
    assert_same(answers, plain)
    assert stats.accepted_tokens > 10


def test_cpu_graphs_replay_steps_with_drafts(tiny_model):
    drafting, wanted = Engine(tiny_model, max_drafts=3), [request(PROMPTS[1], 20, **HOT)]
    drafting.runner.use_cpu_graphs()
    plain = drafting.run(*wanted)
    assert_same(drafting.run(*wanted, speculator=knowing(wanted, plain)), plain)
    assert drafting.runner._forward._graphs[4, None]
