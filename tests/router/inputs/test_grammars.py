"""Each grammar allows what was asked for and nothing else, and a bad one is refused."""

import json
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from baton.core.errors import RequestError
from router.inputs.conversation import Tool
from router.inputs.grammars import AnswerStart
from router.outputs.parsers.answer_formats import TaggedAnswer
from router.outputs.parsers.formats import HERMES
from tests.support.grammars import Model

IN_HERMES = AnswerStart(TaggedAnswer(None, HERMES))
UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
TREE = {"$ref": "#/$defs/T", "$defs": {"T": {"properties": {"left": {"$ref": "#/$defs/T"}}}}}
GBNF = r"""
    root ::= "SELECT " column-name  # a comment
    column-name ::= "caf\u00e9"
        | [\u0030-\u0039]+
"""
LARK = '?start: NUMBER ("+" NUMBER)*\n%import common.NUMBER'


ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$"
)
DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[\d.]*$"}]}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


def schema_of(annotation):
    return TypeAdapter(annotation).json_schema()


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("json_schema", '{"type": "integer"}', ["12"], ["1.5", "12 "]),
        ("json_schema", {"type": "string", "format": "path"}, ['"a"'], ["1"]),
        ("json_schema", {"type": "string", "format": "date"}, ['"2020-01-02"'], ['"a"']),
        ("json_schema", {"x-guidance": {"whitespace_pattern": " +"}}, ["[ ]"], ["[   ]"]),
        ("regex", r"^\w+@a/b\.com\n$", ["x@a/b.com\n"], ["x@a/b.com"]),
        ("choice", ["a", "ab", '"😀\x7f', ""], ["a", "ab", '"😀\x7f', ""], ["b", "aab"]),
        ("choice", [str(n) for n in range(5000)], ["4999"], ["5000"]),
        ("grammar", GBNF, ["SELECT café", "SELECT 12"], ["SELECT "]),
        ("grammar", LARK, ["1+2"], ["1+"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_grammar_allows_what_was_asked_for(model, kind, source, good, bad):
    grammar = getattr(model.grammars, kind)(source, "field")
    assert [text for text in good + bad if model.accepts(grammar, text)] == good


def test_json_can_be_indented_and_not_padded(model):
    grammar = model.grammars.json_schema({"type": "object"}, "field")
    for indent in (None, 4, "\t"):
        assert model.accepts(grammar, json.dumps({"a": [{"b": 1}, 2]}, indent=indent))
    for text in ("[]", "{\n\n}", "{\n" + " " * 40 + "}", "{}\n", " {}"):
        assert not model.accepts(grammar, text)


@pytest.mark.parametrize(
    ("kind", "source", "words"),
    [
        ("json_schema", "{", "not valid JSON"),
        ("json_schema", "[]", "must be a JSON object"),
        ("json_schema", {"minimum": float("nan")}, "Out of range"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ("json_schema", {"$ref": "#/$defs/missing"}, "missing"),
        ("json_schema", {"$ref": "#"}, "no text can meet it"),
        ("json_schema", UNIQUE, "uniqueItems"),
        ("regex", "a(?=b)", "look-around"),
        ("regex", r"[^\s\S]", "no text can meet it"),
        ("regex", "\ud800", "lone surrogate"),
        ("regex", "a" * 600_000, "the limit is 524,288"),
        ("choice", [], "at least one"),
        ("choice", ["\ud800"], "cannot be enforced"),
        ("grammar", "root ::= other", "'other' not found"),
        ("grammar", r'start: "a" /[^\s\S]/', "no text can meet it"),
        ("grammar", "start: <nonesuch>", "unknown special token"),
        ("grammar", "start: " + "(" * 1000 + '"a"' + ")" * 1000, "cannot be enforced"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_refusal_names_the_field(model, kind, source, words):
    with pytest.raises(RequestError, match=words) as refusal:
        getattr(model.grammars, kind)(source, "field")
    assert refusal.value.param == "field"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (schema_of(Annotated[Cat | Dog, Field(discriminator="kind")]), {"kind": "dog"}, {}),
        (schema_of(dict[Literal["a", "b"], int]), {"b": 1}, {"c": 1}),
        (schema_of(Annotated[int, Field(ge=-(2**63), lt=2**63)]), -5, 2**63),
        (schema_of(Annotated[int, Field(ge=10**18, le=2 * 10**18)]), 15 * 10**17, 5),
        (schema_of(Annotated[str, Field(pattern=r"^\[[^]]+\]$")]), "[ab]", "[a]]"),
        (schema_of(Annotated[str, Field(pattern="^[a-z&&[^b]]+$")]), "ac", "b"),
        (DECIMAL, 1.5, "."),
        (
            {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
            {"a": None},
            {"a": 1},
        ),
        ({"propertyNames": {"type": "string", "pattern": "^a"}}, {"ab": 1}, {"b": 1}),
        (schema_of(dict[Annotated[str, Field(max_length=2)], int]), {"a": 1}, {"abc": 1}),
        (schema_of(dict[UUID, int]), {str(UUID(int=10)): 1}, {"a": 1}),
        ({"type": "string", "format": "duration", "pattern": ZOD_DURATION}, "P1DT2H", "P1W2D"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        ({"type": "string", "pattern": r"^(?=.*\d)(?=.*[A-Z])\w+$"}, "a1B", "a1b"),
        ({"type": "string", "pattern": r"^[\w-.]+[^]$"}, "a-.!", "!!"),
        (
            {"properties": {"not": {}, "pattern": {"const": {"not": {}}}}},
            {"pattern": {"not": {}}},
            {"pattern": 1},
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_schemas_of_pydantic_and_zod_are_enforced(model, schema, good, bad):
    grammar = model.grammars.json_schema(schema, "field")
    assert [model.accepts(grammar, json.dumps(value)) for value in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    "odd", [{"pattern": "^(?!x).*$"}, {"pattern": r"(a)\1"}, {"$ref": "#/$defs/missing"}]
)
def test_a_tool_that_is_not_strict_is_called_whatever_its_schema(model, odd):
    schema = {"properties": {"a": {"type": "string"} | odd}, "required": ["a"]}
    grammar = model.grammars.tool_calls([Tool("f", schema)], IN_HERMES, parallel=False)
    assert model.accepts(grammar, HERMES.write([("f", {"a": "x"})]))
    assert model.accepts(grammar, HERMES.write([("f", {"a": 1})])) == ("$ref" in odd)
    with pytest.raises(RequestError):
        model.grammars.tool_calls([Tool("f", schema, strict=True)], IN_HERMES, parallel=False)


@pytest.mark.parametrize("add_tags", [None, "add_tokens"])
def test_a_tool_grammar_allows_the_tokens_that_the_model_was_trained_on(tmp_path, add_tags):
    model = Model(tmp_path, add_tags, HERMES.tags)
    grammar = model.grammars.tool_calls([Tool("f", TREE)], IN_HERMES, parallel=True)
    call = '<tool_call>\n{"name": "f", "arguments": {"left": {"left": {}}}}\n</tool_call>'
    assert model.accepts(grammar, f"\n\n{call}\n{call}")


def test_only_a_strict_tool_is_refused_for_a_keyword(model):
    assert model.grammars.tool_calls([Tool("f", UNIQUE)], IN_HERMES, parallel=False)
    for tools in ([Tool("f", UNIQUE, strict=True)], [Tool("f", {"type": "string"})], []):
        with pytest.raises(RequestError) as refusal:
            model.grammars.tool_calls(tools, IN_HERMES, parallel=False)
        assert refusal.value.param == "tools"
