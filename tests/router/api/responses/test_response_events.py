"""The events and items of a scripted answer, checked by the official client's types and helper."""

import asyncio
import json
from http import HTTPStatus

import pytest
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from baton.core.errors import RequestError
from baton.core.request import FinishReason, Token
from router.api.responses.body import ResponsesBody
from router.api.responses.encoder import ResponsesEncoder
from tests.support.checkpoints import END
from tests.support.equipped import TEMPLATE
from tests.support.streams import Frontend

EVENT = TypeAdapter(ResponseStreamEvent)
TOOLS = [
    {
        "type": "namespace",
        "name": "map",
        "description": "",
        "tools": [{"type": "function", "name": "go"}],
    },
    {"type": "custom", "name": "write"},
]
ANSWER = (
    'Hm.</think>Off.<tool_call>{"name": "map__go", "arguments": {"city": "Oslo"}}</tool_call>'
    '<tool_call>{"name": "write", "arguments": {"input": "a \\"b\\"\\nc"}}</tool_call>'
)


@pytest.fixture(scope="module")
def frontend(equipped_model):
    parsers = {"reasoning_parser": "qwen3", "tool_call_parser": "hermes"}
    return Frontend(equipped_model, chat_template=TEMPLATE, **parsers)


def events_of(frontend, token_ids, reason=FinishReason.STOP, **fields):
    """Streams the tokens one by one. Without a `reason`, the stream fails after the last."""
    fields |= {"input": "Hi", "tools": TOOLS, "chat_template_kwargs": {"thinks": True}}
    body = ResponsesBody.parse(json.dumps(fields).encode())

    async def run():
        stream, data = frontend.open(frontend.prepare(body)), b""
        encoder, [sequence] = ResponsesEncoder(body.outline(), "tiny", stream, None), stream.leaders
        for number, token_id in enumerate(token_ids, 1):
            sequence.tokens.append(Token(token_id))
            sequence.finish_reason = reason if number == len(token_ids) else None
            sequence.on_update()
            data += encoder.events(stream.take())
        if reason:
            return data + encoder.final_events()
        return data + encoder.error_event(RequestError("no node is left", status=HTTPStatus(503)))

    lines = [line for line in asyncio.run(run()).splitlines() if line.startswith(b"data: ")]
    events = [EVENT.validate_json(line[6:]) for line in lines]
    helper = ResponseStreamState(input_tools=omit, text_format=omit)
    assert all(helper.handle_event(event) for event in events)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_reasoning_text_and_calls_are_items_in_order(frontend, spell):
    events = events_of(frontend, [*spell(ANSWER), END])
    response = events[-1].response
    reasoning, message, call, custom = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Off.")
    assert (call.namespace, call.name, json.loads(call.arguments)) == (
        "map",
        "go",
        {"city": "Oslo"},
    )
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "write", 'a "b"\nc')
    assert response.usage.output_tokens_details.reasoning_tokens == len(spell("Hm.</think>"))
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output

    def stages(item):
        own = [e for e in events if item.id == getattr(e, "item_id", None)]
        text = "".join(getattr(event, "delta", "") for event in own)
        return text, " ".join(dict.fromkeys(e.type.removeprefix("response.") for e in own))

    in_part = "content_part.added {0}.delta {0}.done content_part.done".format
    bare = "{0}.delta {0}.done".format
    assert stages(reasoning) == ("Hm.", in_part("reasoning_text"))
    assert stages(message) == ("Off.", in_part("output_text"))
    assert stages(call) == (call.arguments, bare("function_call_arguments"))
    assert stages(custom) == (custom.input, bare("custom_tool_call_input"))


def test_without_parallel_calls_only_the_first_is_returned(frontend, spell):
    *_, last = events_of(frontend, [*spell(ANSWER), END], parallel_tool_calls=False)
    assert [item.type for item in last.response.output] == ["reasoning", "message", "function_call"]
    assert json.loads(last.response.output[-1].arguments) == {"city": "Oslo"}


def test_an_answer_that_is_cut_off_is_incomplete(frontend, spell):
    *_, last = events_of(frontend, spell(ANSWER[: ANSWER.index("Oslo")]), FinishReason.LENGTH)
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in last.response.output] == ["completed"] * 2 + ["incomplete"]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"input": "a b', "a b"), ('{"input": "echo "hi" > a"}', '{"input": "echo "hi" > a"}')],
    ids=["cut off", "unescaped quotes"],
)
def test_a_custom_tools_input_loses_nothing_that_the_model_wrote(frontend, spell, arguments, text):
    answer = '</think><tool_call>{"name": "write", "arguments": ' + arguments
    *_, last = events_of(frontend, [*spell(answer), END])
    assert [item.input for item in last.response.output] == [text]


def test_a_stream_is_not_silent_during_a_long_custom_input(frontend, spell):
    answer = '</think><tool_call>{"name": "write", "arguments": {"input": "%s"}}' % ("a" * 100)
    events = events_of(frontend, [*spell(answer), END])
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert deltas == ["", "", "", "a" * 100]


def test_a_late_failure_is_an_error_and_a_failed_response(frontend, spell):
    *_, error, last = events_of(frontend, spell("Hm"), None)
    assert (error.type, error.message) == ("error", "no node is left")
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
