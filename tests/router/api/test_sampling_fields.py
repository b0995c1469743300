"""Choices, sampling and prompt outputs match transformers, disaggregated or mixed."""

import base64

import numpy as np
import openai
import pytest
import torch
from transformers.generation import logits_process as processors

from tests.support.checkpoints import END
from tests.support.equipped import DEFAULT_LENGTH, SECOND_END, THINK
from tests.support.reference import random_prompts

pytestmark = pytest.mark.model

[PROMPT] = random_prompts([45])  # more than a step takes
ENDLESS = {"ignore_eos": True}


def close(expected):
    return pytest.approx(expected, abs=1e-3)


def test_defaults_and_ends_come_from_the_generation_config(both, tiny_reference):
    [choice] = both.complete(PROMPT, ENDLESS).choices
    assert len(choice.token_ids) == DEFAULT_LENGTH
    tiny_reference.assert_greedy(PROMPT, choice.token_ids)
    for end in (END, SECOND_END):
        [choice] = both.complete(PROMPT, logit_bias={end: 100}).choices
        assert (choice.token_ids, choice.text, choice.finish_reason) == ([end], "", "stop")


def test_choices_differ_and_their_prompt_is_sent_and_counted_once(both):
    options = {"temperature": 1, "seed": 3, "max_tokens": 6}
    answer = both.complete(PROMPT, ENDLESS | {"cache_salt": "uncached"}, n=3, **options)
    assert len({tuple(choice.token_ids) for choice in answer.choices}) == 3
    assert answer.choices[0] == both.complete(PROMPT, ENDLESS, **options).choices[0]
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (45, 18)
    assert usage.prompt_tokens_details.cached_tokens == 0
    assert [a["sent_tokens"] for a in both.split.attempts({"id": answer.id})] == [45]


def test_a_batch_is_its_prompts_in_order_whole_or_streamed(both):
    options = {"n": 2, "temperature": 1, "seed": 1, "echo": True, "stop": ["a", "e"]}
    alone = [c.text for p in ("One", "Two!") for c in both.complete(p, **options).choices]
    batch = both.complete(["One", "Two!"], **options)
    assert [(c.index, c.text) for c in batch.choices] == list(enumerate(alone))
    assert [text[:3] for text in alone] == ["One", "One", "Two", "Two"]

    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = both.clients[0].completions.create(
        model="tiny", prompt=["One", "Two!"], stream=True, stream_options=usage, **options
    )
    streamed = [""] * 4
    for chunk in chunks:
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert (streamed, last.usage) == (alone, batch.usage)
    assert 0 < chunks[0].usage.completion_tokens <= last.usage.completion_tokens


def test_a_prompt_is_scored_as_lm_eval_and_vllm_ask(both, tiny_reference):
    truth = tiny_reference.logprobs(PROMPT[:1], PROMPT[1:])
    chosen = truth[range(44), PROMPT[1:]]
    answer = both.complete(
        PROMPT, {"prompt_logprobs": 2}, echo=True, max_tokens=0, logprobs=20, n=2
    )
    assert answer.usage.completion_tokens == 0
    for choice in answer.choices:
        first, *rest = choice.logprobs.token_logprobs
        assert (first, rest, choice.finish_reason) == (None, close(chosen.tolist()), "length")
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert best == close(truth.max(-1).values.tolist())
        ranks = [
            e[str(t)]["rank"] for e, t in zip(choice.prompt_logprobs[1:], PROMPT[1:], strict=True)
        ]
        assert ranks == ((truth > chosen[:, None]).sum(-1) + 1).tolist()
    chat = both.chat(extra={"prompt_token_ids": PROMPT, "prompt_logprobs": 0})
    assert chat.prompt_token_ids == PROMPT
    assert chat.prompt_logprobs[-1][str(PROMPT[-1])]["logprob"] == close(chosen[-1].item())


def test_processed_logprobs_follow_penalties_bias_and_filters(both, tiny_reference):
    extra = {"repetition_penalty": 1.3, "min_p": 0.02, "top_k": 40, **ENDLESS}
    options = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": {7: 8}}
    [choice] = both.complete(
        PROMPT, extra, temperature=0.8, seed=0, max_tokens=20, logprobs=0, **options
    ).choices
    steps = processors.LogitsProcessorList(
        [
            processors.TemperatureLogitsWarper(0.8),
            processors.MinPLogitsWarper(0.02),
            processors.TopKLogitsWarper(40),
        ]
    )
    expected = []
    for at, token_id in enumerate(choice.token_ids):
        said = choice.token_ids[:at]
        ids = torch.tensor([PROMPT + said])
        logits = tiny_reference.model(ids).logits[:, -1].detach()
        logits[0, 7] += 8
        logits = processors.RepetitionPenaltyLogitsProcessor(1.3)(ids, logits)
        for earlier in set(said):
            logits[0, earlier] -= 0.5 + 0.3 * said.count(earlier)
        expected.append(steps(ids, logits).log_softmax(-1)[0, token_id].item())
    assert len(set(choice.token_ids)) < 20  # so the penalties had work to do
    assert choice.logprobs.token_logprobs == close(expected)


@pytest.mark.parametrize(
    ("extra", "text", "reason"),
    [
        ({}, "aaaaa", "length"),
        ({"max_completion_tokens": 2}, "aa", "length"),
        ({"bad_words": ["aaa"]}, "aabaa", "length"),
        ({"stop": "aa"}, "", "stop"),
        ({"stop": "aa", "include_stop_str_in_output": True}, "aa", "stop"),
        ({"stop": "a", "min_tokens": 3}, "aaa", "stop"),
        ({"stop_token_ids": [64]}, "", "stop"),
        ({"stop_token_ids": [64], "include_stop_str_in_output": True}, "a", "stop"),
        ({"stop_token_ids": [64], "min_tokens": 2}, "bb", "stop"),
        ({"logit_bias": {THINK: 100}}, "", "length"),
        ({"logit_bias": {THINK: 100}, "skip_special_tokens": False}, "<think>" * 5, "length"),
    ],
)
def test_what_ends_or_shapes_the_text(both, spell, extra, text, reason):
    assert spell("ab") == [64, 65]
    [choice] = both.complete("x", extra, max_tokens=5, logit_bias={64: 100, 65: 50}).choices
    assert (choice.text, choice.finish_reason) == (text, reason)


def test_embeddings_are_transformers_and_need_only_the_prefill_node(
    both, tiny_server, tiny_reference
):
    prompts = [PROMPT, PROMPT[:3]]
    states = [tiny_reference.model.model(torch.tensor([p])).last_hidden_state[0] for p in prompts]

    def unit(vector):
        return close((vector / vector.norm()).tolist())

    mean = both.embed(prompts, encoding_format="float")
    assert [each.embedding for each in mean.data] == [unit(s.mean(0)) for s in states]
    assert mean.usage.prompt_tokens == 48
    assert {a["decode_node"] for a in both.split.attempts({"id": mean.id})} == {"prefill-0"}
    with openai.OpenAI(base_url=f"{tiny_server.url}/v1", api_key="none") as client:
        [last] = client.embeddings.create(model="tiny", input=PROMPT, encoding_format="base64").data
    assert np.frombuffer(base64.b64decode(last.embedding), "<f4").tolist() == unit(states[0][-1])


def test_dimensions_keeps_the_start_of_an_embedding_at_unit_length(both):
    [whole] = both.embed([PROMPT], encoding_format="float").data
    [short] = both.embed([PROMPT], encoding_format="float", dimensions=8).data
    start = np.array(whole.embedding[:8])
    assert short.embedding == close((start / np.linalg.norm(start)).tolist())
    with pytest.raises(openai.BadRequestError, match=r"dimensions is 65; this model's .* have 64"):
        both.embed([PROMPT], dimensions=65)


def test_only_allowed_tokens_are_sampled_and_can_be_shown_by_id(both):
    extra = {"allowed_token_ids": [64, 65], "return_tokens_as_token_ids": True}
    [choice] = both.complete(PROMPT, extra, logprobs=2, temperature=100, seed=0).choices
    assert set(choice.token_ids) == {64, 65}
    assert choice.logprobs.tokens == [f"token_id:{each}" for each in choice.token_ids]
    assert choice.logprobs.top_logprobs[0].keys() == {"token_id:64", "token_id:65"}
    [choice] = both.chat(extra=extra | {"allowed_token_ids": [64]}, logprobs=True).choices
    assert {(each.token, *each.bytes) for each in choice.logprobs.content} == {("token_id:64", 97)}


def test_a_long_prompt_is_truncated_on_request(both, spell):
    def kept(**extra):
        return both.complete("abcde", extra, max_tokens=1).choices[0].prompt_token_ids

    assert kept(truncate_prompt_tokens=2) == spell("de")
    assert kept(truncate_prompt_tokens=2, truncation_side="right") == spell("ab")
    assert kept(truncate_prompt_tokens=9) == spell("abcde")
    fitted = {"truncate_prompt_tokens": -1, "stop_token_ids": [64], "allowed_token_ids": [64]}
    [choice] = both.complete("a" * 60_000 + "xyz", fitted, max_tokens=4093).choices
    assert choice.prompt_token_ids == spell("xyz")
    [cut], [short] = both.embed("abcde", {"truncate_prompt_tokens": 2}).data, both.embed("ab").data
    assert cut.embedding == close(short.embedding)
