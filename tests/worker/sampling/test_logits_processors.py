"""Logits processors through a real runner, against transformers' own."""

import re

import pytest
import torch
from llguidance import LLMatcher
from transformers import generation

from baton.core.request import BadWord, ReasoningConfig, TokenBias
from tests.support.checkpoints import END
from tests.support.engine import request
from tests.support.reference import random_prompts

pytestmark = pytest.mark.model

[PROMPT] = random_prompts([27])
DIGITS = LLMatcher.grammar_from_regex("[0-9]{3}-[a-c]")


def text_of(engine, ids):
    return b"".join(engine.grammar_compiler.token_bytes(each) for each in ids)


def counted(presence, frequency):
    def process(ids, logits):
        counts = ids[0, len(PROMPT) :].bincount(minlength=logits.shape[1])
        return logits - frequency * counts - presence * (counts > 0)

    return process


WARM = generation.TemperatureLogitsWarper(0.7)
CASES = {
    "repetition": ({"repetition_penalty": 1.7}, [generation.RepetitionPenaltyLogitsProcessor(1.7)]),
    "counts": ({"presence_penalty": -1.5, "frequency_penalty": 0.4}, [counted(-1.5, 0.4)]),
    "bias, then repetition": (
        {"biases": (TokenBias(PROMPT[0], 6.0), TokenBias(7, -3.0)), "repetition_penalty": 1.3},
        [
            generation.SequenceBiasLogitsProcessor({(PROMPT[0],): 6.0, (7,): -3.0}),
            generation.RepetitionPenaltyLogitsProcessor(1.3),
        ],
    ),
    "allowed tokens": (
        {"allowed_token_ids": (40, *range(40, 70))},
        [generation.PrefixConstrainedLogitsProcessor(lambda *_: list(range(40, 70)), 1)],
    ),
    "min_p": ({"temperature": 0.7, "min_p": 0.2}, [WARM, generation.MinPLogitsWarper(0.2)]),
    "top_k, then top_p": (
        {"temperature": 0.7, "top_k": 12, "top_p": 0.8},
        [WARM, generation.TopKLogitsWarper(12), generation.TopPLogitsWarper(0.8)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_processed_logprobs_equal_transformers(engine, tiny_reference, case):
    params, processors = CASES[case]
    processed = request(PROMPT, 24, top_logprobs=20, processed_logprobs=True, **params)
    plain, answer = engine.run(request(PROMPT[:9], 24), processed)
    tiny_reference.assert_greedy(PROMPT[:9], plain.ids)
    for position, token in enumerate(answer.tokens):
        ids = torch.tensor([PROMPT + answer.ids[:position]])
        with torch.inference_mode():
            logits = tiny_reference.model(ids).logits[:, -1]
        [truth] = generation.LogitsProcessorList(processors)(ids, logits).log_softmax(-1)
        assert token.logprobs.top_values == pytest.approx(truth.topk(20).values.tolist(), abs=1e-3)
        assert token.logprobs.chosen == pytest.approx(truth[token.id].item(), abs=1e-3)
        assert token.logprobs.chosen > -100
        assert "temperature" in params or token.logprobs.rank == 1


def test_raw_logprobs_are_the_models_own_whatever_the_processors(engine, tiny_reference):
    [answer] = engine.run(request(PROMPT, temperature=0.5, biases=(TokenBias(7, 100.0),)))
    assert answer.ids == [7] * 10
    truth = tiny_reference.logprobs(PROMPT, answer.ids)
    assert [t.logprobs.chosen for t in answer.tokens] == pytest.approx(truth[:, 7], abs=2e-4)
    assert [t.logprobs.rank for t in answer.tokens] == [1 + (row > row[7]).sum() for row in truth]


def test_min_tokens_holds_off_a_stop_token_for_exactly_that_long(engine):
    eager = {"biases": (TokenBias(END, 100.0),), "stop_token_ids": (END,)}
    answers = engine.run(*(request(PROMPT, min_tokens=n, **eager) for n in (0, 1, 4)))
    assert [answer.ids.index(END) for answer in answers] == [0, 1, 4]


def test_a_bad_word_may_begin_and_not_end(engine):
    likes = TokenBias(5, 100.0), TokenBias(6, 50.0), TokenBias(7, 75.0)
    [answer] = engine.run(
        request(PROMPT, 7, biases=likes, bad_words=(BadWord((7,)), BadWord((5, 5, 5))))
    )
    assert answer.ids == [5, 5, 6, 5, 5, 6, 5]


def test_allowed_tokens_outrank_bans_and_yield_to_a_grammar(engine):
    banned = {"bad_words": (BadWord((7,)),), "temperature": 1e-5}
    digits = {"grammar": DIGITS, "stop_token_ids": (END,), "temperature": 1e-5}
    first, second = engine.run(
        *(request(PROMPT, allowed_token_ids=(7,), **options) for options in (banned, digits))
    )
    assert first.ids == [7] * 10
    assert re.fullmatch(rb"[0-9]{3}-[a-c]<end>", text_of(engine, second.ids))


def test_a_grammar_is_met_and_outranks_bans(engine):
    options = {"grammar": DIGITS, "stop_token_ids": (END,), "temperature": 1.0, "min_tokens": 9}
    for answer in engine.run(*(request(PROMPT, seed=seed, **options) for seed in range(4))):
        assert re.fullmatch(rb"[0-9]{3}-[a-c]<end>", text_of(engine, answer.ids))


@pytest.mark.parametrize("grammar", ['start: "a" /[^\\s\\S]/', "no grammar at all ("])
def test_a_grammar_that_cannot_be_met_fails_alone(engine, tiny_reference, grammar):
    doomed, neighbour = engine.run(request(PROMPT, grammar=grammar), request(PROMPT))
    assert "the grammar cannot be met" in doomed.failure
    tiny_reference.assert_greedy(PROMPT, neighbour.ids)


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_ends_the_reasoning_and_then_the_grammar_begins(engine, budget):
    thinking = ReasoningConfig("<think>", "</think>", is_open=True, max_tokens=budget)
    eager = {"biases": (TokenBias(END, 100.0),), "stop_token_ids": (END,)}
    [answer] = engine.run(request(PROMPT, 40, grammar=DIGITS, reasoning=thinking, **eager))
    assert re.fullmatch(rb"</think>[0-9]{3}-[a-c]<end>", text_of(engine, answer.ids[budget:]))


@pytest.mark.parametrize(("liking", "start"), [(100.0, b"<t><<</t>"), (-100.0, b"")])
def test_under_a_grammar_the_model_may_think_first_or_not(engine, liking, start):
    thinking = ReasoningConfig("<t>", "</t>", is_open=False, max_tokens=6)
    options = {
        "biases": (TokenBias(engine.grammar_compiler.first_token(b"<"), liking),),
        "grammar": DIGITS,
    }
    [answer] = engine.run(request(PROMPT, 40, reasoning=thinking, stop_token_ids=(END,), **options))
    assert re.fullmatch(start + rb"[0-9]{3}-[a-c]<end>", text_of(engine, answer.ids))


def test_processors_survive_a_replay_from_any_token_and_preemption(engine):
    options = {
        "temperature": 1.0,
        "frequency_penalty": 1.0,
        "repetition_penalty": 1.2,
        "grammar": LLMatcher.grammar_from_regex("[a-f]{4}[0-9]+"),
        "reasoning": ReasoningConfig("<t>", "</t>", is_open=True, max_tokens=4),
    }
    [whole] = engine.run(request(PROMPT, 30, **options))
    cuts = (1, 4, 6, 11)
    replays = [request(PROMPT, 30, whole.ids[:cut], **options) for cut in cuts]
    assert [a.ids for a in engine.run(*replays, blocks=22)] == [whole.ids[cut:] for cut in cuts]
    assert engine.stats.preemptions
