"""Templates, structured output, tools and reasoning, through the official client."""

import json
import re
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from baton.client import Cluster
from tests.support.equipped import CALL, CALLED, KEY, THOUGHT

pytestmark = pytest.mark.model


class Trip(BaseModel, extra="forbid"):
    city: Literal["Oslo", "Århus"]


HI = [{"role": "user", "content": "Hi"}]
SCHEMA = Trip.model_json_schema()
TRIP = r'\{\s*"city"\s*:\s*"(Oslo|Århus)"\s*\}'
TOOLS = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("go", "see")]
THINKS = {"chat_template_kwargs": {"thinks": True}}
OPENING = "<think></think>"
CALLS = [{"id": "c1", "function": {"name": "go", "arguments": '{"city": "Oslo"}'}}]
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "A"}, "B"], "name": None},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "content": "wet ", "tool_call_id": "c1"},
]
ONE_CALL = (
    rf"""<[{CALL}]> {json.dumps('{"name": "go", "arguments": {"city": "Århus"}}')} <[{CALLED}]>"""
)
TWO_CALLS = {"guided_grammar": f'start: "Off." {ONE_CALL} {ONE_CALL}'}


@pytest.mark.parametrize(
    ("messages", "extra", "prompt"),
    [
        (HISTORY, {}, f"system: A\nB<end>assistant: Oslo<end>tool: wet c1<end>{OPENING}"),
        (HI, {"tools": TOOLS, "tool_choice": "none"}, f"[go][see]user: Hi<end>{OPENING}"),
        (HI, THINKS, "user: Hi<end><think>"),
        (HI, {"add_generation_prompt": False}, "user: Hi<end>"),
        (
            [{"role": "assistant", "content": "I "}],
            {"continue_final_message": True},
            "assistant: I ",
        ),
        (HI, {"chat_template": "{{ messages[0].content }}{{ eos_token }}"}, "Hi<end>"),
        (HI, {"chat_template_kwargs": {"chat_template": "{{ x }}", "x": "é"}}, "é"),
    ],
)
def test_what_the_template_is_told(both, spell, messages, extra, prompt):
    assert both.chat(messages, extra, max_tokens=1).prompt_token_ids == spell(prompt)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages[0].content * 10**9 }}", "MiB of memory"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if", "broken"),
    ],
)
def test_a_requests_template_has_limits(both, template, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        both.chat(extra={"chat_template": template})
    assert refusal.value.param == "chat_template"


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"chat_template": "a"}, "--trust-request-chat-template"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "--trust-request-chat-template"),
        ({"reasoning_max_tokens": 1}, "--reasoning-parser"),
    ],
)
def test_a_field_that_needs_a_flag_names_it(tiny_server, fields, flag):
    status, answer = tiny_server.call("/v1/chat/completions", {"messages": HI} | fields)
    assert (status, flag in answer["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "logit_bias": {92: 100}}, r"\{\s*\}"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, TRIP),
        ({"structured_outputs": {"json": SCHEMA}}, TRIP),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [bc]'}}, "a[bc]"),
        ({"guided_json": json.dumps(SCHEMA)}, TRIP),
        ({"guided_regex": "é{2}"}, "éé"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'start: "a" /[bc]/'}, "a[bc]"),
    ],
)
def test_every_way_of_asking_for_structure(both, extra, pattern):
    for choice in both.chat(extra=extra, n=2, temperature=1, seed=0, max_tokens=200).choices:
        assert re.fullmatch(pattern, choice.message.content)
        assert choice.finish_reason == "stop"


def test_a_dead_end_in_a_grammar_is_an_error_whole_or_in_mid_stream(both):
    extra = {"guided_grammar": 'start: /[ab]{3}/ near\nnear: "c" dead\ndead: /x/ /[^\\s\\S]/'}
    with pytest.raises(openai.BadRequestError) as refusal:
        both.chat(extra=extra, max_tokens=20)
    assert refusal.value.param == "guided_grammar"
    with pytest.raises(openai.APIError, match="cannot be met"):
        list(
            both.clients[0].chat.completions.create(
                model="tiny", messages=HI, stream=True, extra_body=extra
            )
        )


@pytest.mark.parametrize(
    ("choice", "names"),
    [("required", {"go", "see"}), ({"type": "function", "function": {"name": "see"}}, {"see"})],
)
def test_a_required_call_is_enforced(both, choice, names):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    [answer] = both.chat(max_tokens=300, **options).choices
    [call] = answer.message.tool_calls
    assert call.function.name in names
    assert re.fullmatch(TRIP, call.function.arguments)
    assert (answer.message.content, answer.finish_reason) == (None, "tool_calls")
    [cut] = both.chat(max_tokens=len(answer.token_ids) - 5, **options).choices
    assert (len(cut.message.tool_calls), cut.finish_reason) == (1, "length")


def test_a_required_call_makes_up_no_arguments(both):
    tool = {"name": "go", "parameters": {"properties": SCHEMA["properties"], "required": ["city"]}}
    options = {"tools": [{"type": "function", "function": tool}], "logit_bias": {11: 100}}  # commas
    [answer] = both.chat(
        tool_choice="required", parallel_tool_calls=False, max_tokens=200, **options
    ).choices
    assert re.fullmatch(TRIP, answer.message.tool_calls[0].function.arguments)


def test_calls_that_the_model_chooses_are_read_whole_or_streamed(both):
    def summary(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
        return choice.message.content, calls, choice.finish_reason

    options = {"tools": TOOLS, "max_tokens": 200}
    call = ("go", '{"city": "Århus"}')
    [whole] = both.chat(extra=TWO_CALLS, **options).choices
    assert summary(whole) == ("Off.", [call, call], "tool_calls")
    assert len({each.id for each in whole.message.tool_calls}) == 2
    with both.clients[0].chat.completions.stream(
        model="tiny", messages=HI, extra_body=TWO_CALLS, **options
    ) as stream:
        assert summary(stream.get_final_completion().choices[0]) == summary(whole)
    assert summary(both.chat(extra=TWO_CALLS, parallel_tool_calls=False, **options).choices[0])[
        1
    ] == [call]
    assert summary(both.chat(extra=TWO_CALLS, tool_choice="none", **options).choices[0])[1:] == (
        [],
        "stop",
    )


def test_thinking_is_split_off_and_ended_before_a_grammar_starts(both):
    extra = THINKS | {"reasoning_max_tokens": 4, "guided_choice": ["done"], "logit_bias": {64: 99}}
    answer = both.chat(extra=extra, max_tokens=20)
    [choice] = answer.choices
    message = choice.message
    assert (message.reasoning_content, message.reasoning, message.content) == (
        "aaaa",
        "aaaa",
        "done",
    )
    assert choice.token_ids[4] == THOUGHT
    assert answer.usage.completion_tokens_details.reasoning_tokens == 5


def test_thinking_has_no_budget_by_default(both):
    [choice] = both.chat(extra=THINKS, logit_bias={64: 99}, max_tokens=50).choices
    assert (choice.message.reasoning, choice.message.content) == ("a" * 50, "")


def test_the_clients_parser_takes_a_structured_answer(both):
    answer = both.clients[0].chat.completions.parse(
        model="tiny", messages=HI, response_format=Trip, max_tokens=200
    )
    assert isinstance(answer.choices[0].message.parsed, Trip)


def test_functions_are_answered_in_their_own_form_and_the_answer_can_be_sent_back(both):
    options = {"functions": [tool["function"] for tool in TOOLS], "max_tokens": 200}
    [forced] = both.chat(function_call={"name": "see"}, **options).choices
    call = forced.message.function_call
    assert (call.name, forced.finish_reason) == ("see", "function_call")
    assert re.fullmatch(TRIP, call.arguments)
    assert forced.message.tool_calls is None

    history = [*HI, forced.message.to_dict(), {"role": "function", "name": "see", "content": "wet"}]
    with both.clients[0].chat.completions.stream(
        model="tiny", messages=history, extra_body=TWO_CALLS, **options
    ) as stream:
        call = stream.get_final_completion().choices[0].message.function_call
    assert (call.name, call.arguments) == ("go", '{"city": "Århus"}')
    [unparsed] = both.chat(extra=TWO_CALLS, function_call="none", **options).choices
    assert (unparsed.message.function_call, unparsed.finish_reason) == (None, "stop")
    with pytest.raises(openai.BadRequestError, match="only one of tools and functions"):
        both.chat(tools=TOOLS, **options)


def test_rl_clients_get_the_rendered_prompt_and_the_unparsed_answer(both):
    extra = THINKS | {"reasoning_max_tokens": 2, "guided_choice": ["done"], "logit_bias": {64: 99}}
    expected = "user: Hi<end><think>", "aa</think>done"
    message = both.chat(extra=extra).choices[0].message
    assert (message.text_after_process, message.raw_prediction) == expected
    first, *others = (
        chunk.choices[0].delta
        for chunk in both.clients[0].chat.completions.create(
            model="tiny", messages=HI, stream=True, extra_body=extra | {"return_token_ids": True}
        )
    )
    raw = "".join(delta.raw_prediction for delta in (first, *others))
    assert (first.text_after_process, raw) == expected
    choices = both.complete(["x", [5]], n=2, logit_bias={64: 99}, max_tokens=2).choices
    assert [each.text_after_process for each in choices] == ["x", "x", None, None]
    assert {each.raw_prediction for each in choices} == {"aa"}


def test_a_samples_text_is_the_answer_before_parsing(both):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    options |= {"chat_template_kwargs": {"thinks": True}, "reasoning_max_tokens": 0}
    [sample] = Cluster(both.split.url, api_key=KEY).chat([HI], max_tokens=200, **options)
    assert re.fullmatch(r"</think>\s*<tool_call>\n\{.*\}\n</tool_call>\n?", sample.text, re.DOTALL)


TAG = {"structures": [{"begin": "a=", "schema": {"const": 7}, "end": ";"}], "triggers": ["a"]}


@pytest.mark.parametrize(
    "extra",
    [
        {"response_format": {"type": "structural_tag", **TAG}},
        {"structured_outputs": {"structural_tag": json.dumps(TAG)}},
        {"structural_tag": json.dumps(TAG)},
    ],
)
def test_a_structural_tag_takes_over_at_its_trigger(both, extra):
    [choice] = both.chat(extra=extra, logit_bias={64: 100, 22: 50}, max_tokens=8).choices
    assert choice.message.content == "a=7;a=7;"


@pytest.mark.parametrize(("mode", "bias"), [("required", {}), ("auto", {CALL: 100})])
def test_allowed_tools_limits_the_calls_and_not_the_prompt(both, spell, mode, bias):
    def ask(name):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        options = {"logit_bias": bias, "parallel_tool_calls": False, "max_tokens": 200}
        return both.chat(tools=TOOLS, tool_choice=choice, **options)

    for name in ("go", "see"):
        answer = ask(name)
        assert [call.function.name for call in answer.choices[0].message.tool_calls] == [name]
        assert answer.prompt_token_ids == spell(f"[go][see]user: Hi<end>{OPENING}")
    with pytest.raises(openai.BadRequestError, match="'fly', which is not in tools"):
        ask("fly")
