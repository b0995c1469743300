"""Gemma 4's arguments, which are not JSON, and its thinking."""

import json

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.inputs.conversation import Tool
from router.inputs.grammars import AnswerStart
from router.outputs.events import ToolCallArguments, ToolCallStart
from router.outputs.parsers.answer_formats import TaggedAnswer
from router.outputs.parsers.formats import GEMMA4
from router.outputs.parsers.parser import OutputParser
from tests.support.grammars import Model
from tests.support.parsing import parse
from tests.support.template_router import ARGUMENTS, USER, Family, parsed_calls, result

QUOTE = '<|"|>'
texts = st.text('a{}[]:,"<\\\n é', max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def call(members):
    return f"<|tool_call>call:f{{{members}}}<tool_call|>".replace("'", QUOTE)


def arguments_of(text):
    _, content, [(name, arguments)] = parse(OutputParser(tools=GEMMA4), text)
    assert (content, name) == ("", "f")
    return json.loads(arguments)


@given(st.dictionaries(texts, values, max_size=3))
def test_any_arguments_come_back_as_written(arguments):
    assert arguments_of(GEMMA4.write([("f", arguments)])) == arguments


@pytest.mark.parametrize(
    ("members", "arguments"),
    [
        ("a:'say \"hi\"\n',\nb: [1, {c:None},],", {"a": 'say "hi"\n', "b": [1, {"c": None}]}),
        ("a:rain in Oslo',b:12'", {"a": "rain in Oslo", "b": "12"}),
        ("a:Oslo,first name:", {"a": "Oslo", "first name": ""}),
        ('"a": "x\\n", \'b\':{"c": 1}', {"a": "x\n", "b": {"c": 1}}),
    ],
)
def test_arguments_as_models_miswrite_them(members, arguments):
    assert arguments_of(call(members)) == arguments


def test_a_string_is_streamed_and_stays_open_if_it_is_cut_off():
    parser = OutputParser(tools=GEMMA4)
    events = parser.push(f"<|tool_call>call:f{{a:[{QUOTE}rm -r /tm")
    assert events == [ToolCallStart(0, "f"), ToolCallArguments(0, '{"a": ["rm -r /tm')]
    assert parser.flush() == []


def test_nesting_has_no_limit():
    [(_, arguments)] = parse(OutputParser(tools=GEMMA4), [call("a:" + "[" * 3000)])[2]
    assert arguments == '{"a": ' + "[" * 3000


def closed(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return schema | {"additionalProperties": False}


SHORT = {"type": "string", "maxLength": 3}
CAT, DOG = closed(age={"type": "integer"}, kind={"const": "cat"}), closed(age=SHORT, kind=SHORT)
TREE = closed(left={"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]})


@pytest.fixture(scope="module", params=[None, "add_special_tokens"])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("gemma4"), request.param, GEMMA4.tags)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (SHORT | {"minLength": 1}, ["'a'", "'\"}\n'"], ["''", "'abcd'", '"a"']),
        ({"type": ["number", "boolean", "null"]}, ["-1.5e3", "true", "null"], ["'1'", "01"]),
        ({"type": ["integer", "null"], "maximum": 12}, ["12", "null"], ["13", "1.5"]),
        ({"enum": ["a", "ab", 1, 12, None]}, ["'a'", "'ab'", "1", "12", "null"], ["'b'", "2"]),
        ({"type": "string", "pattern": "^a.$"}, ['"ab"'], ['"b"']),
        (
            {"type": "array", "items": SHORT, "minItems": 2, "maxItems": 3},
            ["['a','b']", "['','','']"],
            ["['a']", "['','','','']", "[1,2]"],
        ),
        (closed(b=SHORT, A={"const": 1}), ["{A:1,b:'x'}"], ["{A:1}", "{A:1,b:'x',c:1}"]),
        (closed(**{"a:b": SHORT}), ["{'a:b':''}"], ["{a:b:''}"]),
        ({"type": "object", "additionalProperties": SHORT}, ["{}", "{a b:'',c:''}"], ["{a:1}"]),
        (
            {"anyOf": [CAT, DOG]},
            ["{age:1,kind:'cat'}", "{age:'1',kind:'dog'}"],
            ["{age:1,kind:'dog'}"],
        ),
        ({"$ref": "#/$defs/tree"}, ["{left:{left:null}}"], ["{left:{}}"]),
        ({"type": "array", "prefixItems": [SHORT], "maxItems": 1}, ['["a"]'], ["[1]"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_grammar_enforces_a_schema_in_the_models_own_spelling(model, schema, allowed, refused):
    root = closed(a=schema) | {"$defs": {"tree": TREE}}
    start = AnswerStart(TaggedAnswer(None, GEMMA4))
    grammar = model.grammars.tool_calls([Tool("f", root, strict=True)], start, parallel=False)
    assert [v for v in allowed + refused if model.accepts(grammar, call(f"a:{v}"))] == allowed
    for text in [model.babble(grammar, 0), *(call(f"a:{value}") for value in allowed)]:
        jsonschema_rs.validate(root, arguments_of([text.strip()]))


@pytest.mark.model
@pytest.mark.parametrize("template", ["trl:gemma4_v4", "trl:gemma4_v10"])
def test_thinking_text_and_a_call_are_sent_back_as_they_were_written(tmp_path, template):
    more_tags = ["<|channel>", "<channel|>", "<|tool_response>"]
    family = Family(tmp_path, template, "GEMMA4", more_tags)
    turn = f"<|channel>thought\nHm.\n<channel|>Wait.{GEMMA4.write([('go', ARGUMENTS)])}"
    message = family.answer(turn, reasoning_effort="high")
    assert (message["reasoning"], message["content"]) == ("Hm.", "Wait.")
    assert parsed_calls(message) == [("go", ARGUMENTS)]
    history = [USER, message, result(message["tool_calls"][0]["id"])]
    response = f"<|tool_response>response:go{{value:{QUOTE}Result1{QUOTE}}}<tool_response|>"
    assert family.prompt(history).endswith(f"<|turn>model\n{turn}{response}")
    stop_ids = family.prepare([USER])[1].requests[0].params.stop_token_ids
    assert family.model.backend.token_to_id("<|tool_response>") in stop_ids
