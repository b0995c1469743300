"""Each format's grammar allows the family's own calls, and its parser reads what that allows."""

import json

import jsonschema_rs
import pytest

from baton.core.errors import RequestError
from router.inputs.conversation import Conversation, Tool
from router.inputs.grammars import AnswerStart
from router.inputs.request import Constraint, ConstraintKind, GenerationRequest
from router.inputs.structured_output import output_structure
from router.outputs.parsers import formats
from router.outputs.parsers.answer_formats import TaggedAnswer
from router.outputs.parsers.parser import OutputParser
from tests.support.grammars import Model, token_tags
from tests.support.parsing import SAMPLE_CALLS, SAMPLES, parse

GO = {
    "properties": {
        "to": {"type": "string", "maxLength": 4},
        "mode": {"anyOf": [{"$ref": "#/$defs/Mode"}, {"type": "null"}]},
        "by": {"type": "array", "items": {"$ref": "#/$defs/Line"}, "maxItems": 1},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "fast": {"type": "boolean"},
    },
    "required": ["by"],
    "$defs": {"Mode": {"enum": ["1", '}"<']}, "Line": {"const": 1}},
}
TOOLS = [Tool("go", GO, strict=True), Tool("now"), Tool("now_utc")]
ANSWER = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "parameters": {"const": {}}},
    "required": ["name"],
    "additionalProperties": False,
}


class Served:
    def __init__(self, folder, name, add_tags=None):
        self.format = getattr(formats, name)
        answer_tags = formats.THINK_AND_RESPONSE_TAGS.answer_tags
        tags = [*token_tags(self.format), *answer_tags, "<|python_tag|>"]
        self.model = Model(folder, add_tags, tags)

    def ask(self, tools=TOOLS, **fields):
        request = GenerationRequest(id="a", conversation=Conversation([], tools=tools), **fields)
        start = AnswerStart(TaggedAnswer(formats.THINK_AND_RESPONSE_TAGS, self.format))
        structure = output_structure(request, self.model.grammars, start, has_tool_parser=True)
        self.grammar, _, self.options = structure

    def accepts(self, text):
        return self.model.accepts(self.grammar, text)

    def parse(self, text):
        return parse(OutputParser(tools=self.format, options=self.options), [text])[1:]


@pytest.fixture(
    params=[(name, tags) for name in SAMPLES for tags in (None, "add_special_tokens")], ids=str
)
def served(request, tmp_path):
    served = Served(tmp_path, *request.param)
    served.sample = SAMPLES[request.param[0]]
    return served


def test_a_forced_call_is_in_the_models_format_and_fits_its_schema(served):
    served.ask(tool_choice="required", parallel_tool_calls=False)
    assert not served.accepts(served.sample)
    served.ask(tool_choice="required")
    assert served.accepts(served.sample)
    assert served.accepts(served.format.write([("go", {"to": "", "by": []})]))
    for seed in range(4):
        content, calls = served.parse(served.model.babble(served.grammar, seed))
        assert calls
        assert not content
        for name, arguments in calls:
            jsonschema_rs.validate(GO if name == "go" else {"const": {}}, json.loads(arguments))


def test_under_auto_text_is_free_and_a_strict_call_is_not(served):
    served.ask()
    sample = served.sample
    texts = ["", "Hi <b>\n{", '{"a": 1}', "<response>Hi</response>", sample, f"\n\n{sample}"]
    assert [text for text in texts if not served.accepts(text)] == []
    assert not served.accepts(sample.replace("[1]", "[2]"))
    if served.format.trigger:
        assert served.accepts(f"Let me see.\n{sample}")
        assert not served.accepts("Let me see.\n" + sample.replace("go", "run"))


@pytest.mark.parametrize("tags", [None, "add_special_tokens"])
def test_granite_may_start_its_calls_with_plain_text(tmp_path, tags):
    served = Served(tmp_path, "GRANITE", tags)
    served.ask()
    sample = SAMPLES["GRANITE"].replace("<|tool_call|>", "<tool_call>")
    assert served.accepts(sample)
    assert not served.accepts(sample.replace("[1]", "[2]"))
    assert served.parse(sample) == ("", [(name, json.dumps(each)) for name, each in SAMPLE_CALLS])
    for text in ("<tool_call> is a tag", f"Write {sample}"):
        assert served.parse(text) == (text, [])


def test_a_strict_tool_leaves_the_arguments_of_the_others_free(served):
    served.ask([Tool("go", GO), Tool("now", strict=True)])
    arguments = {"-n": 1, "fast": True, "to": "12345"}
    text = served.format.write([("go", arguments)])
    assert served.accepts(text)
    assert served.parse(text) == ("", [("go", json.dumps(arguments))])
    assert not served.accepts(served.format.write([("now", arguments)]))


def test_with_a_response_format_the_answer_is_a_call_or_fits_it(served):
    served.ask(constraint=Constraint(ConstraintKind.JSON_SCHEMA, ANSWER, "response_format"))
    call = served.format.write(SAMPLE_CALLS[:1])
    assert served.accepts(call)
    assert not served.accepts(call.replace("[1]", "[2]"))
    content, [(name, arguments)] = served.parse(call)
    assert (content, name, json.loads(arguments)) == ("", *SAMPLE_CALLS[0])
    for answer in ({"name": "Ada", "parameters": {}}, {"name": "go"}):
        for text in (json.dumps(answer), json.dumps(answer, indent=2)):
            assert served.accepts(text)
            assert served.parse(text) == (text, [])
    assert not any(map(served.accepts, ["Hi", "{}"]))


@pytest.mark.parametrize("name", ["QWEN3_CODER", "PYTHONIC", "DEEPSEEK_V32"])
@pytest.mark.parametrize(
    ("types", "value"), [("boolean", True), (["integer", "null"], None), (["string", "null"], None)]
)
def test_a_constant_may_be_in_jsons_spelling_or_in_pythons(tmp_path, name, types, value):
    served = Served(tmp_path, name)
    served.ask([Tool("f", {"properties": {"a": {"type": types}}})], tool_choice="required")
    text = served.format.write([("f", {"a": value})])
    for each in (text, text.replace(json.dumps(value), repr(value))):
        assert served.accepts(each)
        assert served.parse(each) == ("", [("f", json.dumps({"a": value}))])


@pytest.mark.parametrize("add_tags", [None, "add_special_tokens"])
def test_a_mistral_call_may_have_an_id(tmp_path, add_tags):
    served = Served(tmp_path, "MISTRAL_ARGS", add_tags)
    served.ask(tool_choice="required")
    text = "[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{}"
    assert served.accepts(text)
    assert served.parse(text) == ("", [("now", "{}")])


def test_a_free_object_takes_any_parameter_in_tags(tmp_path):
    served = Served(tmp_path, "QWEN3_CODER")
    served.ask([Tool("f", {"additionalProperties": {"type": "string"}})], tool_choice="required")
    text = served.format.write([("f", {"a": "1", "b": "x\n"})])
    assert served.accepts(text)
    assert served.parse(text) == ("", [("f", r'{"a": "1", "b": "x\n"}')])


@pytest.mark.parametrize(
    "tool",
    [Tool("a>b"), Tool("f", {"properties": {"a>": {}}}), Tool("f", {"minProperties": 1}, True)],
)
def test_what_a_format_cannot_write_is_refused(tmp_path, tool):
    with pytest.raises(RequestError, match="has no place for"):
        Served(tmp_path, "QWEN3_CODER").ask([tool], tool_choice="required")


@pytest.mark.parametrize("name", ["QWEN3_CODER", "PYTHONIC"])
@pytest.mark.parametrize("odd", [{"enum": []}, {"enum": ["\x7f😀"]}])
def test_an_odd_optional_parameter_does_not_stop_a_call(tmp_path, name, odd):
    served = Served(tmp_path, name)
    schema = {"properties": {"": {}, "a": odd, "b": {"type": "string"}}, "required": ["b"]}
    served.ask([Tool("f", schema)], tool_choice="required")
    assert served.accepts(served.format.write([("f", {"b": "x"})]))
