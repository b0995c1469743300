"""Each grammar allows what was asked for and nothing else, and a bad one is refused."""

import json
import random

import pytest
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import RequestError
from baton.core.settings import ToolCallParser
from router.inputs.conversation import Tool
from router.inputs.grammars import GrammarBuilder
from router.outputs.parsers.formats import DEFAULT_TOOL_FORMAT, TOOL_FORMATS
from router.outputs.parsers.parser import OutputParser
from tests.support.checkpoints import END, write_tokenizer
from tests.support.parsing import parse

HERMES = TOOL_FORMATS[ToolCallParser.HERMES]
UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
TREE = {"$ref": "#/$defs/T", "$defs": {"T": {"properties": {"left": {"$ref": "#/$defs/T"}}}}}
GBNF = r"""
    root ::= "SELECT " column-name  # a comment
    column-name ::= "caf\u00e9"
        | [\u0030-\u0039]+
"""
LARK = '?start: NUMBER ("+" NUMBER)*\n%import common.NUMBER'


class Model:
    def __init__(self, folder, add_tags=None):
        path = str(write_tokenizer(folder) / "tokenizer.json")
        self.backend = tokenizers.Tokenizer.from_file(path)
        if add_tags:
            getattr(self.backend, add_tags)(list(HERMES.tags))
            self.backend.save(path)
        self.grammars = GrammarBuilder(Tokenizer(folder))
        self.vocabulary = LLTokenizer(self.backend.to_str(), eos_token=END)

    def accepts(self, grammar, text):
        matcher, ids = LLMatcher(self.vocabulary, grammar), self.backend.encode(text).ids
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def babble(self, grammar, seed):
        """Returns the text of random tokens that the grammar allows."""
        matcher, ids, choose = LLMatcher(self.vocabulary, grammar), [], random.Random(seed).choice
        while END not in ids:
            ids.append(choose([i for i, ok in enumerate(matcher.compute_logit_bias()) if ok]))
            assert matcher.consume_token(ids[-1])
        return self.backend.decode(ids[:-1], skip_special_tokens=False)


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


@pytest.mark.parametrize("add_tags", [None, "add_tokens", "add_special_tokens"])
@pytest.mark.parametrize(
    "form", [HERMES, TOOL_FORMATS[ToolCallParser.LLAMA3_JSON], DEFAULT_TOOL_FORMAT]
)
@pytest.mark.parametrize("parallel", [False, True])
def test_whatever_a_tool_grammar_allows_is_read_back_as_calls(tmp_path, add_tags, form, parallel):
    def takes(value):
        members = {"properties": {"x": {"$ref": "#/$defs/X"}}, "additionalProperties": False}
        return members | {"required": ["x"], "$defs": {"X": {"const": value}}}

    model = Model(tmp_path, add_tags)
    tools = [Tool("now"), Tool("get", takes(1)), Tool("get_all", takes('}"<'))]
    expected = {"now": {}, "get": {"x": 1}, "get_all": {"x": '}"<'}}
    grammar, counts = model.grammars.tool_calls(tools, form, parallel=parallel), set()
    for seed in range(8):
        _, content, calls = parse(OutputParser(tools=form), model.babble(grammar, seed))
        assert not content
        assert all(json.loads(arguments) == expected[name] for name, arguments in calls)
        counts.add(len(calls))
    assert (min(counts), max(counts) > 1) == (1, parallel)


@pytest.mark.parametrize("add_tags", [None, "add_tokens"])
def test_a_tool_grammar_allows_the_tokens_that_the_model_was_trained_on(tmp_path, add_tags):
    model = Model(tmp_path, add_tags)
    grammar = model.grammars.tool_calls([Tool("f", TREE)], HERMES, parallel=True)
    call = '<tool_call>\n{"name": "f", "arguments": {"left": {"left": {}}}}\n</tool_call>'
    assert model.accepts(grammar, f"\n\n{call}\n{call}")


def test_only_a_strict_tool_is_refused_for_a_keyword(model):
    assert model.grammars.tool_calls([Tool("f", UNIQUE)], HERMES, parallel=False)
    for tools in ([Tool("f", UNIQUE, strict=True)], [Tool("f", {"type": "string"})], []):
        with pytest.raises(RequestError) as refusal:
            model.grammars.tool_calls(tools, HERMES, parallel=False)
        assert refusal.value.param == "tools"
