"""Anthropic's client on a disaggregated cluster. Chat completions give the expected answers."""

import json
import socket
from http.client import HTTPResponse
from pathlib import Path
from urllib.parse import urlsplit

import anthropic
import pytest

from router.api.anthropic.bodies import MessagesBody
from tests.support.equipped import DEFAULT_LENGTH, KEY

pytestmark = pytest.mark.model

KEYED = {"x-api-key": KEY}
HI = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "input_schema": CITY}


@pytest.fixture(scope="module")
def client(both):
    with anthropic.Anthropic(base_url=both.split.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(messages=HI, max_tokens=20, **fields):
        fields |= {"model": "tiny", "messages": messages, "max_tokens": max_tokens}
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def chat(both, messages=HI, **fields):
    return both.clients[0].chat.completions.create(model="tiny", messages=messages, **fields)


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_the_answer_is_that_of_a_chat_completion(both, client, ask):
    length = DEFAULT_LENGTH + 3  # `max_tokens` overrides the model's default
    expected = chat(both, [{"role": "system", "content": "Be brief"}, *HI], max_tokens=length)
    message = ask(system="Be brief", max_tokens=length)
    assert [block.text for block in message.content] == [expected.choices[0].message.content]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", length)
    assert message.system_fingerprint == expected.system_fingerprint
    counted = client.messages.count_tokens(model="tiny", system="Be brief", messages=HI)
    assert counted.input_tokens == prompt_tokens(message) == expected.usage.prompt_tokens
    assert both.split.get(f"/requests/{message.id}")["attempts"][0]["prefill_node"] == "prefill-0"


def test_the_stop_sequence_that_matched_is_named(ask):
    text = ask().content[0].text
    stop = next(character for character in text if character not in (text[0], "\ufffd"))
    message = ask(stop_sequences=["never written", stop])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
    assert message.content[0].text == text.partition(stop)[0]


def test_a_tool_loop(both, ask):
    forced = {"type": "tool", "name": "weather"}
    first = ask(tools=[WEATHER], tool_choice=forced, max_tokens=200)
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask([*HI, *turns], tools=[WEATHER])
    function = {"name": "weather", "arguments": json.dumps(call.input)}
    turns = [
        {"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]},
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    tools = [{"function": {"name": "weather", "parameters": CITY}}]
    expected = chat(both, [*HI, *turns], tools=tools, max_tokens=20)
    assert prompt_tokens(second) == expected.usage.prompt_tokens
    assert second.content[0].text == expected.choices[0].message.content


def test_an_output_format_is_enforced(ask):
    message = ask(output_config={"format": {"type": "json_schema", "schema": CITY}}, max_tokens=99)
    assert (json.loads(message.content[0].text), message.stop_reason) == (
        {"city": "Oslo"},
        "end_turn",
    )


def test_thinking_ends_at_its_budget(both, ask):
    messages = [*HI, {"role": "assistant", "content": "<think>So"}]
    extra = {"continue_final_message": True, "reasoning_max_tokens": 8}
    expected = chat(both, messages, max_tokens=20, extra_body=extra)
    message = ask(messages, thinking={"type": "enabled", "budget_tokens": 8})
    thinking, text = message.content
    assert thinking.thinking == expected.choices[0].message.reasoning
    assert text.text == expected.choices[0].message.content
    thinking_tokens = message.usage.output_tokens_details.thinking_tokens
    assert thinking_tokens == expected.usage.completion_tokens_details.reasoning_tokens


def test_claude_codes_next_turn_hits_the_cache_despite_its_billing_line(client):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}

    def turn(fingerprint, messages):
        billing = f"x-anthropic-billing-header: cc_version=2.1.0.{fingerprint}; cch={fingerprint};"
        with client.beta.messages.stream(  # it posts to /v1/messages?beta=true
            model="claude-sonnet-4-5-20250929",
            max_tokens=64_000,
            system=[
                {"type": "text", "text": billing},
                {"type": "text", "text": "You are a coding agent. " * 5, **cached},
            ],
            messages=messages,
            tools=[WEATHER | {"defer_loading": False, "eager_input_streaming": True}],
            metadata={"user_id": json.dumps({"session_id": "s"})},
            thinking={"type": "adaptive"},
            output_config={"effort": "high", "format": {"type": "json_schema", "schema": CITY}},
            tool_choice={"type": "none"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["claude-code-20250219", "context-management-2025-06-27"],
            extra_headers={"x-claude-code-session-id": "s"},
        ) as stream:
            return stream.get_final_message()

    first = turn("1a2", [{"role": "user", "content": [{"type": "text", "text": "Hi", **cached}]}])
    turns = [{"role": "assistant", "content": first.content[0].text}, *HI]
    second = turn("f9e", [*HI, *turns, {"role": "system", "content": "A reminder"}])
    assert first.usage.cache_read_input_tokens == 0
    # Whole blocks of 16 tokens are cached. The first prompt ends with two tags that this one lacks.
    assert second.usage.cache_read_input_tokens == (prompt_tokens(first) - 2) // 16 * 16
    assert (second.model, second.context_management.applied_edits) == ("tiny", [])


def test_a_max_tokens_of_zero_only_fills_the_cache(ask, request):
    system = f"{request.node.name} " * 2
    warming = ask(system=system, max_tokens=0)
    assert (warming.content, warming.usage.output_tokens) == ([], 0)
    assert (warming.stop_reason, warming.usage.input_tokens > 64) == ("max_tokens", True)
    assert ask(system=system).usage.input_tokens <= 16


@pytest.mark.parametrize("tools", [[], [WEATHER]], ids=["in the router", "in a worker"])
def test_a_prompt_past_the_limit_gets_the_words_that_clients_look_for(client, ask, tools):
    messages = [{"role": "user", "content": "a" * 5000}]
    count = client.messages.count_tokens(model="tiny", messages=messages, tools=tools).input_tokens
    with pytest.raises(anthropic.BadRequestError) as raised:
        ask(messages, tools=tools)
    error = raised.value.body["error"]
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith(f"prompt is too long: {count} tokens > 4095 maximum")


@pytest.mark.parametrize("tools", [[], [WEATHER]], ids=["in the router", "in a worker"])
def test_too_large_a_max_tokens_is_refused_unless_the_client_chose_it(client, ask, tools):
    count = client.messages.count_tokens(model="tiny", messages=HI, tools=tools).input_tokens
    fields = {"tools": tools, "stop_sequences": [ask(tools=tools).content[0].text[0]]}
    with pytest.raises(anthropic.BadRequestError) as raised:
        ask(max_tokens=4097 - count, **fields)
    words = f"input length and `max_tokens` exceed context limit: {count} + {4097 - count} > 4096"
    assert raised.value.body["error"]["message"].startswith(words)
    for accepted in (
        {"max_tokens": 4096 - count},
        {"max_tokens": 9000, "system": "x-anthropic-billing-header: cch=1;"},
        {"max_tokens": 9000, "extra_headers": {"User-Agent": "claude-cli/2.1.0 (external, cli)"}},
    ):
        assert ask(**accepted, **fields).stop_reason == "stop_sequence"


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEYED, 200),
        ({"authorization": f"Bearer {KEY}"}, 200),
        ({"authorization": f"Bearer {KEY}", "x-api-key": "another server's"}, 200),
        ({"authorization": "Bearer another server's", **KEYED}, 200),
        ({"x-api-key": "wrong"}, 401),
        ({}, 401),
    ],
)
def test_the_key_goes_in_either_header(both, path, headers, status):
    got, answer = both.split.call(path, {"messages": HI, "max_tokens": 1}, headers)
    assert got == status
    if status == 401:
        assert answer["error"]["type"] == "authentication_error"
        assert "x-api-key" in answer["error"]["message"]


def test_the_models_are_listed_for_a_key_in_x_api_key(both):
    status, answer = both.split.call("/v1/models", None, KEYED)
    assert (status, [model["id"] for model in answer["data"]]) == (200, ["tiny"])
    assert both.split.call("/v1/models", None, {"x-api-key": "wrong"})[0] == 401


@pytest.mark.parametrize(
    ("path", "body", "status", "error_type"),
    [
        ("", {"model": "other", "messages": HI, "max_tokens": 1}, 404, "not_found_error"),
        ("", "{", 400, "invalid_request_error"),
        ("", None, 405, "invalid_request_error"),
        ("/count_tokens", {}, 400, "invalid_request_error"),
        ("/batches", {}, 404, "not_found_error"),
    ],
)
def test_errors_have_anthropics_shape(both, path, body, status, error_type):
    got, answer = both.split.call(f"/v1/messages{path}", body, KEYED)
    assert (got, answer["type"], answer["error"]["type"]) == (status, "error", error_type)


def test_an_error_of_the_http_layer_has_that_shape_too(both):
    address = urlsplit(both.split.url)
    with socket.create_connection((address.hostname, address.port), 60) as connection:
        connection.sendall(b"POST /v1/messages?beta=true HTTP/1.1\r\ncontent-length: x\r\n\r\n")
        with HTTPResponse(connection) as response:
            response.begin()
            assert (response.status, json.load(response)["type"]) == (400, "error")


def test_every_field_is_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/anthropic.md").read_text()
    names = [*MessagesBody.model_fields, *MessagesBody.unsupported]
    assert [name for name in names if f"`{name}`" not in manual] == []
