"""A prompt holds all that a chat request gave, whatever the template leaves out."""

import json
import re

import pytest
from transformers import AutoTokenizer

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import RequestError
from router.api.openai.schemas.conversation import ChatFields
from router.inputs.chat_template import PromptRenderer
from router.outputs.parsers.answer_formats import TaggedAnswer
from router.outputs.parsers.formats import HERMES

FUNCTION = {"name": "rain", "description": "Is it wet?", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
OFFER = (
    f"You can call these functions:\n{json.dumps(FUNCTION)}\nTo call one, answer in this form:\n"
    '{"name": <its name>, "arguments": <a JSON object>}\n\n'
)
OSLO, ARHUS = (f'{{"name": "rain", "arguments": {{"in": "{x}"}}}}' for x in ("Oslo", "Århus"))
RESULTS = "<tool_response>\nwet\n</tool_response>\n\n<tool_response>\ndry\n</tool_response>"
WRITES_TOOLS = "{{ tools | tojson if tools }}"
TEXT = "[{{ m.role }}|{{ m.content }}]"
CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments.in }}){% endfor %}"


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(city):
    function = {"name": "rain", "arguments": {"in": city}}
    return {"id": city, "type": "function", "function": function}


HISTORY = [
    say("user", "Rain?"),
    say("assistant", "Wait.", tool_calls=[call("Oslo"), call("Århus")]),
    say("tool", "wet", tool_call_id="Oslo"),
    say("tool", "dry", tool_call_id="Århus"),
]


@pytest.fixture
def render(tiny_model):
    def run(template, messages, calls=None, in_parts=False, **fields):
        answer = TaggedAnswer(None, calls) if calls else TaggedAnswer()
        renderer = PromptRenderer(Tokenizer(tiny_model, template), True, in_parts, answer)
        return renderer.render(ChatFields(messages=messages, **fields).to_conversation())

    return run


def test_a_template_that_writes_everything_gives_transformers_prompt(render, tiny_model):
    body = TEXT + "{{ m.name }}{{ m.thinking }}" + CALLS
    template = WRITES_TOOLS + "{{ documents is none }}" + each_message(body)
    messages = [say("system", "Be brief.", name="Ada"), *HISTORY]
    messages.append(say("assistant", "Both.", reasoning_content="Hm."))
    theirs = AutoTokenizer.from_pretrained(tiny_model)
    expected = theirs.apply_chat_template(messages, TOOLS, chat_template=template, tokenize=False)
    assert render(template, messages, tools=TOOLS) == expected


@pytest.mark.parametrize(
    ("body", "rest"),
    [
        (TEXT, f"[assistant|Wait.\n{OSLO}\n{ARHUS}][tool|wet][tool|dry]"),
        (TEXT + CALLS, "[assistant|Wait.](Oslo)(Århus)[tool|wet][tool|dry]"),
        (
            "{% if m.role != 'tool' %}" + TEXT + "{% endif %}",
            f"[assistant|Wait.\n{OSLO}\n{ARHUS}][user|{RESULTS}]",
        ),
        (
            "{{ raise_exception('no such role') if m.role == 'tool' }}" + TEXT,
            f"[assistant|Wait.\n{OSLO}\n{ARHUS}][user|{RESULTS}]",
        ),
        (
            TEXT + "{{ m.tool_calls[0].function.arguments.in if m.tool_calls }}",
            "[assistant|Wait.]Oslo[tool|wet][assistant|]Århus[tool|dry]",
        ),
        (
            "{% if m.tool_calls %}" + CALLS + "{% else %}" + TEXT + "{% endif %}",
            "[assistant|Wait.](Oslo)(Århus)[tool|wet][tool|dry]",
        ),
    ],
    ids=["no calls", "no tools", "no results", "refuses results", "one call", "no text by calls"],
)
def test_what_a_template_leaves_out_of_tool_use_is_written_as_text(render, body, rest):
    assert render(each_message(body), HISTORY, tools=TOOLS) == f"[user|{OFFER}Rain?]{rest}"


def test_calls_are_written_as_the_parser_reads_them(render):
    prompt = render(each_message(TEXT), HISTORY, HERMES, tools=TOOLS)
    assert 'form:\n<tool_call>\n{"name": <its name>' in prompt
    assert f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{ARHUS}\n</tool_call>" in prompt


def test_a_requests_own_template_loses_no_tools(render):
    own = each_message(TEXT)
    assert render(None, HISTORY[:1], tools=TOOLS, chat_template=own) == f"[user|{OFFER}Rain?]"


def test_tools_reach_a_template_that_takes_parts_and_pictures_keep_their_place(render):
    template = each_message("{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}")
    question = say("user", [{"type": "image_url", "image_url": "data:,"}, "Rain?"])
    prompt = render(template, [question, *HISTORY[1:]], in_parts=True, tools=TOOLS)
    assert prompt == f"{OFFER}<image>Rain?Wait.\n{OSLO}\n{ARHUS}wetdry"


def test_results_follow_the_order_of_their_calls(render):
    swapped = [*HISTORY[:2], HISTORY[3], HISTORY[2]]
    assert render(each_message(TEXT + CALLS), swapped).endswith("(Oslo)(Århus)[tool|wet][tool|dry]")


@pytest.mark.parametrize(
    ("condition", "prompt"),
    [
        ("m.role != 'system'", "[user|One\n\nHi][assistant|Yes][user|Two\n\nBye]"),
        (
            "m.role != 'system' or loop.first",
            "[system|One][user|Hi][assistant|Yes][user|Two\n\nBye]",
        ),
    ],
)
def test_a_system_message_that_is_left_out_becomes_the_users(render, condition, prompt):
    roles = ("system", "user", "assistant", "system", "user")
    messages = list(map(say, roles, ("One", "Hi", "Yes", "Two", "Bye")))
    template = each_message("{% if " + condition + " %}" + TEXT + "{% endif %}")
    assert render(template, messages) == prompt


def test_speakers_names_are_written_but_not_a_lone_assistants(render):
    messages = [say("user", "Hi", name="Ada"), say("assistant", "Yes", name="Bot")]
    assert render(each_message(TEXT), messages) == "[user|Ada: Hi][assistant|Yes]"
    messages.append(say("assistant", "No", name="Critic"))
    assert render(each_message(TEXT), messages).endswith("|Bot: Yes][assistant|Critic: No]")


def test_a_template_may_cut_past_thinking_off_an_answer(render):
    template = each_message("{{ m.content.split('</think>')[-1] }}")
    assert render(template, [say("assistant", "<think>Hm</think>Yes"), say("user", "?")]) == "Yes?"


@pytest.mark.parametrize(
    ("messages", "fields", "param"),
    [
        ([say("user", "First"), say("user", "Last")], {}, "messages.0.content"),
        (HISTORY[:1], {"chat_template_kwargs": {"tools": TOOLS}}, "chat_template_kwargs.tools"),
        (HISTORY[:2], {"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(render, messages, fields, param):
    with pytest.raises(RequestError) as refusal:
        render("{{ messages[-1].content }}", messages, **fields)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({}, "//"),
        ({"reasoning_effort": "high"}, "high/True/True"),
        ({"reasoning_effort": "none"}, "none/False/False"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": 0}}, "low/0/0"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"thinking": 0}}, "low/0/0"),
    ],
)
def test_the_template_is_told_the_reasoning_effort(render, fields, told):
    template = each_message(TEXT) + "{{ reasoning_effort }}/{{ enable_thinking }}/{{ thinking }}"
    assert render(template, HISTORY[:1], **fields) == f"[user|Rain?]{told}"


def refuse(condition):
    return "{{ raise_exception('refused') if " + condition + " }}"


@pytest.mark.parametrize(
    ("known", "asked", "told"),
    [
        (["none", "high"], "minimal", "high"),
        (["low", "medium", "xhigh"], "high", "xhigh"),
        (["low", "medium", "high"], "none", "low"),
        (["low", "medium", "high"], "max", "high"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(render, known, asked, told):
    template = refuse(f"reasoning_effort not in {known}") + each_message(TEXT)
    prompt = render(template + "{{ reasoning_effort }}", HISTORY[:1], reasoning_effort=asked)
    assert prompt == f"[user|Rain?]{told}"


def text_call(call_id, arguments='{"in":"Oslo"}'):
    function = {"name": "rain", "arguments": arguments}
    return say("assistant", "", tool_calls=[{"id": call_id, "function": function}])


def result(call_id):
    return say("tool", "wet", tool_call_id=call_id)


def test_a_template_that_wants_ids_of_nine_characters_gets_them_for_any_id(render):
    body = "{% for c in m.tool_calls %}" + refuse("c.id | length != 9")
    body += "{{ c.function | tojson }}<{{ c.id }}>{% endfor %}{% if m.role == 'tool' %}"
    body += refuse("m.tool_call_id | length != 9") + "<{{ m.tool_call_id }}>{% endif %}" + TEXT
    given = ["call_0123456789abcdef01234567", "toolu_01A", "", "abcDEF123"]
    messages = [HISTORY[0], *(make(each) for each in given for make in (text_call, result))]
    prompt = render(each_message(body), messages)
    ids = re.findall("<([A-Za-z0-9]{9})>", prompt)
    assert (ids[::2], len(set(ids)), ids[-1]) == (ids[1::2], 4, "abcDEF123")
    assert prompt.startswith(render(each_message(body), messages[:3]))


def test_a_template_that_joins_arguments_as_text_gets_the_clients_text(render, tiny_model):
    calls = "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    template, messages = each_message(TEXT + calls), [HISTORY[0], text_call("a"), result("a")]
    theirs = AutoTokenizer.from_pretrained(tiny_model)
    expected = theirs.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert render(template, messages) == expected
    assert 'rain{"in": "Århus"}' in render(template, HISTORY)


def test_a_template_that_writes_an_id_in_place_of_the_name_gets_the_name_in_it(render):
    calls = "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.arguments.in }}){% endfor %}"
    assert render(each_message(TEXT + calls + "{{ m.tool_call_id }}"), HISTORY).endswith(
        "(functions.rain:0 Oslo)(functions.rain:1 Århus)"
        "[tool|wet]functions.rain:0[tool|dry]functions.rain:1"
    )


def test_calls_that_share_an_id_are_paired_with_their_results_in_order(render):
    calls = "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.arguments.in }}){% endfor %}"
    made = [call("Oslo") | {"id": "a"}, call("Rome") | {"id": "b"}, call("Nice") | {"id": "a"}]
    results = [say("tool", text, tool_call_id=each) for text, each in ("2b", "1a", "3a")]
    turn = [say("assistant", "", tool_calls=made), *results]
    prompt = render(each_message(TEXT + calls + "{{ m.tool_call_id }}"), [HISTORY[0], *turn * 2])
    assert re.findall(r"\[tool\|(\d)\]functions.rain:(\d)", prompt) == [
        *zip("123123", "012345", strict=True)
    ]


def test_a_template_that_numbers_calls_itself_gets_its_numbers_in_the_results(render):
    call = "functions.{{ c.function.name }}:{{ loop.index0 }} {{ c.function.arguments.in }}"
    calls = "{% for c in m.tool_calls %}(" + call + "){% endfor %}{{ m.tool_call_id }}"
    prompt = render(each_message(TEXT + calls), HISTORY + HISTORY[1:])
    assert prompt.endswith("[tool|wet]functions.rain:0[tool|dry]functions.rain:1")


def test_a_result_follows_its_own_call_if_an_earlier_call_has_none(render):
    template = each_message(refuse("m.tool_calls | length > 1") + TEXT + CALLS)
    prompt = render(template, [*HISTORY[:2], HISTORY[3]])
    assert prompt.endswith("(Oslo)[assistant|](Århus)[tool|dry]")


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        ('{"in": "Os', '(arguments={"in": "Os)'),
        ("[1]", "(arguments=[1])"),
        ("null", "()"),
        ("", "()"),
    ],
)
def test_arguments_that_are_no_object_reach_a_template_that_wants_one(render, arguments, written):
    pairs = "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}"
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}(" + pairs + "){% endfor %}"
    prompt = render(each_message(TEXT + calls), [HISTORY[0], text_call("a", arguments)])
    assert prompt == f"[user|Rain?][assistant|]rain{written}"


ALTERNATES = refuse("m.role != ['user', 'assistant'][loop.index0 % 2]")


@pytest.mark.parametrize(
    ("check", "turns", "prompt"),
    [
        (ALTERNATES, "user:A user:B", "[user|A\n\nB]"),
        (ALTERNATES, "system:A user:B", "[user|A\n\nB]"),
        (ALTERNATES, "assistant:A user:B", "[user|...][assistant|A][user|B]"),
        (refuse("not m.content"), "user:A assistant: user:B", "[user|A][user|B]"),
        (
            refuse("m.role == 'system' and not loop.first"),
            "system:A developer:B user:C",
            "[system|A\n\nB][user|C]",
        ),
        (
            refuse("m.role == 'system' and not loop.first"),
            "system:A user:B system:C",
            "[system|A][user|B\n\nC]",
        ),
        (
            refuse("m.role == 'system'"),
            "system:A assistant: assistant:B",
            "[user|A][assistant|][assistant|B]",
        ),
    ],
    ids=[
        "twice",
        "system",
        "greeting",
        "empty",
        "two systems",
        "later system",
        "no more than needed",
    ],
)
def test_turns_that_a_template_refuses_are_rearranged(render, check, turns, prompt):
    messages = [say(*turn.split(":")) for turn in turns.split()]
    assert render(each_message(check + TEXT), messages) == prompt


@pytest.mark.parametrize(
    ("condition", "rest"),
    [
        (
            "m.tool_calls | length > 1",
            "(Oslo)[tool|wet][assistant|](Århus)[tool|dry][user|So?]",
        ),
        (
            "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'",
            "(Oslo)(Århus)[tool|wet][tool|dry][assistant|...][user|So?]",
        ),
    ],
)
def test_tool_use_that_a_template_refuses_keeps_the_templates_own_form(render, condition, rest):
    prompt = render(each_message(refuse(condition) + TEXT + CALLS), [*HISTORY, say("user", "So?")])
    assert prompt == f"[user|Rain?][assistant|Wait.]{rest}"


@pytest.mark.parametrize(
    ("texts", "written"),
    [(["A", "B"], "A\n\nB]0\n\n1"), (["", "B"], "B]0\n\n1"), ([""], "...]0")],
)
def test_turns_that_are_rearranged_keep_their_reasoning(render, texts, written):
    turns = [say("assistant", text, reasoning_content=str(at)) for at, text in enumerate(texts)]
    template = each_message(ALTERNATES + refuse("not m.content") + TEXT + "{{ m.thinking }}")
    prompt = render(template, [HISTORY[0], *turns, say("user", "So?")])
    assert prompt == f"[user|Rain?][assistant|{written}[user|So?]"


def test_a_tool_needs_no_description(render):
    tools = "{% for t in tools %}{{ t.function.name + ':' + t.function.description }}{% endfor %}"
    prompt = render(tools + each_message(TEXT), HISTORY[:1], tools=[{"function": {"name": "f"}}])
    assert prompt == "f:[user|Rain?]"


def test_a_refusal_that_no_rewrite_helps_is_the_templates_own_error(render):
    with pytest.raises(RequestError, match="refused the messages: refused"):
        render(refuse("true"), HISTORY, tools=TOOLS)


@pytest.mark.parametrize(
    ("fields", "written"),
    [
        ({"content": None, "refusal": "No."}, "No.]"),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No.]"),
        ({"content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}, "A"]}, "A]Hm"),
        (
            {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]},
            "]Hm",
        ),
        ({"content": [{"type": "redacted_thinking", "data": "x"}, "A"]}, "A]"),
        ({"content": [{"type": "output_text", "text": "A"}]}, "A]"),
        ({"function_call": {"name": "rain", "arguments": '{"in": "Oslo"}'}}, "](Oslo)"),
    ],
)
def test_an_assistants_past_turn_is_read_as_clients_send_it(render, fields, written):
    template = each_message(TEXT + "{{ m.reasoning_content }}" + CALLS)
    assert render(template, [{"role": "assistant"} | fields]) == f"[assistant|{written}"


def test_an_image_in_its_original_detail_is_one_in_high_detail():
    def links(detail):
        part = {"type": "image_url", "image_url": {"url": "data:,", "detail": detail}}
        return ChatFields(messages=[say("user", [part])]).to_conversation().media_links

    assert links("original") == links("high") != links("low")


@pytest.mark.parametrize(
    ("opening", "prompt"),
    [
        ("{{ documents[0].title }}: {{ documents[0].text }}", "A: It rains.[user|Rain?]"),
        ("", '[user|You can use these documents:\n{"title": "A", "text": "It rains."}\n\nRain?]'),
    ],
)
def test_documents_are_shown_whether_or_not_the_template_reads_them(render, opening, prompt):
    documents = [{"title": "A", "text": "It rains."}]
    assert render(opening + each_message(TEXT), HISTORY[:1], documents=documents) == prompt


def test_a_template_that_loops_over_tools_serves_a_chat_without_any(render):
    template = "<tools>{% for tool in tools %}{{ tool }}{% endfor %}</tools>" + each_message(TEXT)
    assert render(template, [say("user", "Rain?")]) == "<tools></tools>[user|Rain?]"


def test_a_list_of_types_becomes_a_union_if_the_template_refuses_it(render):
    template = (
        "{% for tool in tools %}{{ tool.function.name }}"
        "{% for p in tool.function.parameters.properties.values() %}"
        "{{ raise_exception('no') if p.type and p.type is not string }}{{ p | tojson }}"
        "{% endfor %}{% endfor %}"
    )
    parameters = {"properties": {"in": {"type": ["string", "null"]}}}
    tools = [{"type": "function", "function": FUNCTION | {"parameters": parameters}}]
    prompt = render(template + each_message(TEXT), [say("user", "Rain?")], tools=tools)
    assert prompt == 'rain{"anyOf": [{"type": "string"}, {"type": "null"}]}[user|Rain?]'
