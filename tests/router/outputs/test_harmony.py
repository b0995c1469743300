"""gpt-oss works with no flag under its published template, on all three protocols."""

import asyncio
import json
import re

import jsonschema_rs
import pytest

from baton.core.errors import RequestError
from baton.core.request import FinishReason, Token
from router.api.anthropic.bodies import CountTokensBody, MessagesBody
from router.api.anthropic.encoder import MessageEncoder
from router.api.anthropic.token_limits import apply_token_limits
from router.api.openai.encoders.chat import ChatEncoder
from router.api.openai.schemas.generation import ChatBody
from router.api.responses.body import ResponsesBody
from router.api.responses.encoder import ResponsesEncoder
from tests.support.checkpoints import END
from tests.support.template_router import (
    ARGUMENTS,
    SCHEMA,
    TOOLS,
    USER,
    Family,
    calls,
    parsed_calls,
    result,
    say,
)

pytestmark = pytest.mark.model

NEXT = "<|end|><|start|>assistant"
THOUGHT, PREAMBLE, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
CALL = f"<|channel|>commentary to=functions.go <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}"
AS_IN_TEMPLATE = f" to=functions.go<|channel|>commentary json<|message|>{json.dumps(ARGUMENTS)}"
TURN = f"{THOUGHT}Hm.{NEXT}{PREAMBLE}Wait.{NEXT}{CALL}<|call|>"
SENT_BACK = (
    f"Question1{NEXT}{THOUGHT}Hm.{NEXT}{PREAMBLE}Wait.{NEXT}{AS_IN_TEMPLATE}<|call|>"
    f'<|start|>functions.go to=assistant{PREAMBLE}"Result1"{NEXT}'
)
STRICT = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
ANSWER = {"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": ANSWER}}
LIMIT = 1 << 16


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return Family(tmp_path_factory.mktemp("gpt_oss"), "trl:gptoss", "HARMONY")


def respond(family, body, text):
    """Returns the protocol's response if the model writes `text`, up to a stop token."""
    prepared, model = family.router.prepare(body, LIMIT), family.router.model

    async def run():
        stream = family.router.open(prepared)
        [sequence] = stream.leaders
        for token_id in [*family.model.backend.encode(text).ids, END]:
            sequence.tokens.append(Token(token_id))
            if token_id in sequence.request.params.stop_token_ids:
                sequence.finish_reason = FinishReason.STOP
            sequence.on_update()
            if sequence.finish_reason:
                break
        deltas = await stream.take_all()
        if isinstance(body, ResponsesBody):
            encoder = ResponsesEncoder(body.outline(), "tiny", stream, None)
            await encoder.finish(deltas)
        else:
            kind = ChatEncoder if isinstance(body, ChatBody) else MessageEncoder
            encoder = kind(body, model, stream)
        return json.loads(encoder.document(deltas))

    return asyncio.run(run())


def prompt_of(family, body):
    return family.theirs.decode(list(family.router.prepare(body, LIMIT).requests[0].token_ids))


def parsed(body_type, **fields):
    return body_type.parse(json.dumps(fields).encode())


def test_a_chats_turn_stops_at_the_call_and_can_be_sent_back(gpt_oss):
    answer = respond(gpt_oss, ChatBody(messages=[USER], tools=TOOLS), f"{TURN}{FINAL}More")
    [choice] = answer["choices"]
    message = choice["message"]
    assert (message["reasoning"], message["content"]) == ("Hm.", "Wait.")
    assert (parsed_calls(message), choice["finish_reason"]) == ([("go", ARGUMENTS)], "tool_calls")
    counted = gpt_oss.model.backend.encode("<|message|>Hm.<|end|>").ids
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == len(counted)
    history = [USER, message, result(message["tool_calls"][0]["id"])]
    assert gpt_oss.prompt(history).endswith(SENT_BACK)


def test_a_responses_turn_can_be_sent_back(gpt_oss):
    tools = [{"type": "function", "strict": False} | TOOLS[0]["function"]]
    output = respond(gpt_oss, parsed(ResponsesBody, input=[USER], tools=tools), TURN)["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call"]
    done = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "Result1"}
    body = parsed(ResponsesBody, input=[USER, *output, done], tools=tools)
    assert prompt_of(gpt_oss, body).endswith(SENT_BACK)


def test_an_anthropic_turn_can_be_sent_back(gpt_oss):
    fields = {"max_tokens": 999, "tools": [{"name": "go", "input_schema": SCHEMA}]}
    blocks = respond(gpt_oss, parsed(MessagesBody, messages=[USER], **fields), TURN)["content"]
    assert [block["type"] for block in blocks] == ["thinking", "text", "tool_use"]
    done = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "Result1"}
    messages = [USER, say("assistant", blocks), say("user", [done])]
    assert prompt_of(gpt_oss, parsed(MessagesBody, messages=messages, **fields)).endswith(SENT_BACK)


@pytest.mark.parametrize("later", [[], [say("assistant", "Text1", thinking="So."), USER]])
def test_a_history_with_no_preamble_gives_transformers_prompt(gpt_oss, later):
    call = calls(("a", ARGUMENTS), content="") | {"thinking": "Hm.", "reasoning": "Hm."}
    messages = [say("system", "Rule1"), USER, call, result("a"), *later]
    theirs = gpt_oss.theirs.apply_chat_template(
        messages, TOOLS, add_generation_prompt=True, tokenize=False
    )
    undated = [re.sub("date: .*", "", prompt) for prompt in (gpt_oss.prompt(messages), theirs)]
    assert undated[0] == undated[1]
    assert ("Hm." in theirs) == (not later)


def test_an_effort_becomes_the_nearest_that_the_model_knows(gpt_oss):
    asked = ("none", "minimal", "low", "medium", "high", "xhigh", "max", None)
    prompts = (gpt_oss.prompt([USER], reasoning_effort=effort) for effort in asked)
    levels = [re.search(r"Reasoning: (\w+)", prompt)[1] for prompt in prompts]
    assert levels == ["low"] * 3 + ["medium"] + ["high"] * 3 + ["medium"]


def test_a_default_that_the_template_cannot_join_leaves_the_tool_in_its_namespace(gpt_oss):
    parameters = {"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 1}}}
    tools = [{"type": "function", "function": {"name": "go", "parameters": parameters}}]
    assert "type go = (_: {\n// Default: 1\nn?: number" in gpt_oss.prompt([USER], tools=tools)


def test_the_answers_schema_is_in_the_prompt_and_is_counted(gpt_oss):
    config = {"format": {"type": "json_schema", "schema": ANSWER}}
    fields = {"system": "Rule1", "messages": [USER], "output_config": config}
    prompt = prompt_of(gpt_oss, parsed(MessagesBody, max_tokens=9, **fields))
    shown = re.search("Rule1\n\n# Response Formats\n\n## response\n\n(.*)", prompt)[1]
    assert json.loads(shown) == ANSWER
    count = json.loads(parsed(CountTokensBody, **fields).respond(gpt_oss.router.processor, LIMIT))
    assert count["input_tokens"] == len(gpt_oss.model.backend.encode(prompt).ids)


TAG = {"triggers": ["<a"], "structures": [{"begin": "<a>", "schema": ANSWER, "end": "</a>"}]}
BAD_CALL = CALL.replace("true", "1")
JSON = f'{FINAL}{{"a": 1}}'


@pytest.mark.parametrize(
    ("fields", "allowed", "refused"),
    [
        ({"tool_choice": "required"}, [CALL, AS_IN_TEMPLATE], [BAD_CALL, JSON, f"{THOUGHT}a"]),
        (
            {"tools": STRICT},
            [CALL, f"{FINAL}a < b", FINAL, f"{PREAMBLE}Wait.{NEXT}{CALL}"],
            [BAD_CALL, CALL.replace("go", "run"), f"{PREAMBLE}Wait.{NEXT}{BAD_CALL}", "Hi"],
        ),
        ({"response_format": FORMAT}, [CALL, JSON], [BAD_CALL, f"{FINAL}Hi", '{"a": 1}']),
        (
            {"response_format": FORMAT, "tools": None},
            [JSON, JSON.replace("final", "final <|constrain|>json")],
            [CALL, f'{FINAL}{{"a": 2}}', f"{PREAMBLE}Wait.{NEXT}{JSON}"],
        ),
        ({"guided_regex": "[0-9]+"}, [f"{FINAL}12"], [f"{FINAL}a", "12"]),
        ({"structural_tag": TAG}, [f'{FINAL}Hi <a>{{"a": 1}}</a>'], [f"{FINAL}<a>1</a>"]),
        ({"guided_choice": ["a", "b"]}, [f"{FINAL}a"], [f"{FINAL}c"]),
        ({"guided_grammar": 'start: r0+\nr0: "a"\n%ignore " "'}, [f"{FINAL}a a"], [FINAL]),
    ],
)
def test_a_grammar_holds_for_the_messages_after_the_reasoning(gpt_oss, fields, allowed, refused):
    grammar = gpt_oss.prepare([USER], **fields)[1].requests[0].params.grammar
    for opening in ("", "<|start|>assistant"):  # the second is after reasoning
        accepted = [t for t in allowed + refused if gpt_oss.model.accepts(grammar, opening + t)]
        assert accepted == allowed


def test_random_tokens_within_the_grammar_are_a_valid_call_or_answer(gpt_oss):
    closed = {"properties": {"fast": {"type": "boolean"}}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "go", "parameters": closed}}]
    body, prepared = gpt_oss.prepare([USER], tools=tools, response_format=FORMAT)
    kinds = set()
    for seed in range(12):
        text = gpt_oss.model.babble(prepared.requests[0].params.grammar, seed)
        message = respond(gpt_oss, body, text)["choices"][0]["message"]
        kinds.add(is_call := "tool_calls" in message)
        value = parsed_calls(message)[0][1] if is_call else json.loads(message["content"])
        jsonschema_rs.validate(closed if is_call else ANSWER, value)
    assert kinds == {False, True}


def test_a_continued_message_is_text_from_its_first_token(gpt_oss):
    fields = {"continue_final_message": True, "guided_regex": "[0-9]+", "tools": None}
    body, prepared = gpt_oss.prepare([USER, say("assistant", "It is")], **fields)
    params = prepared.requests[0].params
    assert gpt_oss.model.accepts(params.grammar, "4")
    assert params.reasoning is None
    assert respond(gpt_oss, body, "4<|return|>")["choices"][0]["message"]["content"] == "4"


def test_a_budget_closes_the_analysis_and_bans_a_second_one(gpt_oss):
    chat = gpt_oss.prepare([USER], reasoning_max_tokens=1024)[1]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    body = parsed(MessagesBody, messages=[USER], max_tokens=2000, thinking=thinking)
    for prepared in (chat, apply_token_limits(body, gpt_oss.router.prepare(body), LIMIT)):
        params = prepared.requests[0].params
        reasoning, [banned] = params.reasoning, params.bad_words
        assert (reasoning.start, reasoning.end, reasoning.max_tokens) == (THOUGHT, "<|end|>", 1024)
        assert gpt_oss.theirs.decode(banned.token_ids) == "<|start|>assistant<|channel|>a"
    assert not gpt_oss.prepare([USER])[1].requests[0].params.bad_words


def test_a_name_that_no_header_can_hold_is_refused(gpt_oss):
    tools = [{"type": "function", "function": {"name": "a b"}}]
    with pytest.raises(RequestError, match="has no place for"):
        gpt_oss.prepare([USER], tools=tools, tool_choice="required")
