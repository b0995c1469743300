"""Turns each way of asking for structured output into one checked llguidance grammar."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from operator import methodcaller
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import RequestError
from router.inputs.answer_grammar import AnswerGrammar
from router.inputs.call_grammar import CallGrammar
from router.inputs.channel_grammar import ChannelGrammar
from router.inputs.conversation import Tool
from router.inputs.json_schemas import JsonSchema, enforceable
from router.inputs.lark_rules import LarkRules
from router.inputs.structural_tag import structural_tag_lark
from router.outputs.parsers.answer_formats import AnswerFormat, ChannelAnswer, TaggedAnswer
from router.outputs.parsers.reasoning import ReasoningState

MAX_GRAMMAR_BYTES = 512 << 10  # it travels to nodes with every attempt

_JSON_OPTIONS = {
    "whitespace_pattern": r" |\n[ \t]{0,32}",  # allows indentation, but not endless padding
    "lenient": True,  # an unenforceable keyword is then a warning, which `_checked` judges
}
_NO_PARAMETERS = {"additionalProperties": False}
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|.)")


Finish = Callable[[AnswerGrammar], str]  # calls one of the methods that return the grammar
_ONLY_CALLS: Finish = methodcaller("calls")


class AnswerStart(NamedTuple):
    """A model's format, and the place in it at which a chat's prompt ends."""

    format: AnswerFormat
    state: ReasoningState = ReasoningState.MAY_OPEN


class GrammarBuilder:
    """Builds llguidance grammars, and compiles each once to check that it can be enforced.

    Each method returns a grammar for `LLMatcher`, or raises a `RequestError` that names `field`.
    Compiling can take any time and memory, and can overflow the stack, which kills the process.
    So call the methods only in a worker process.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: LLTokenizer | str | None = None

    def load_vocabulary(self) -> LLTokenizer | str:
        """Indexes the vocabulary on the first call. If that fails, it returns the reason."""
        if self._vocabulary is None:
            try:
                source = self._tokenizer.backend.to_str()
                self._vocabulary = LLTokenizer(source, eos_token=self._tokenizer.eos_token_id)
            except ValueError as error:  # the model can still be served
                self._vocabulary = f"llguidance cannot read this model's tokenizer: {error}"
        return self._vocabulary

    def json_schema(self, schema: JsonSchema | str, field: str) -> str:
        """Refuses a keyword that it cannot enforce. An unknown `format` is only an annotation."""
        return self._lark(f"start: {_json_rule(_answer_schema(schema, field), field)}", field)

    def regex(self, pattern: str, field: str) -> str:
        """Returns a grammar under which the whole answer matches `pattern`."""
        _check_text(pattern, field)
        return self._checked(LLMatcher.grammar_from_regex(pattern), field)

    def choice(self, choices: Sequence[str], field: str) -> str:
        if not choices:
            raise RequestError(f"{field} must list at least one choice", param=field)
        # As one terminal, because a rule can have only so many alternatives.
        return self._lark(f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}", field)

    def grammar(self, text: str, field: str) -> str:
        """Takes Lark that begins at `start`, or GBNF (EBNF with `::=`) that begins at `root`."""
        _check_text(text, field)
        return self._lark(_from_gbnf(text, field) if _GBNF_RULE.search(text) else text, field)

    def structural_tag(self, value: Mapping[str, object] | str, field: str) -> str:
        def json_rule(schema: JsonSchema) -> str:
            return _json_rule(_answer_schema(schema, field), field)

        return self._lark(structural_tag_lark(value, self._special_ids, json_rule, field), field)

    def in_answer(self, grammar: str, start: AnswerStart, field: str) -> str:
        """Returns the grammar of a chat's answer whose text follows `grammar`."""
        whole = self._answer_grammar(start, parallel=False).text_in(grammar)
        return grammar if whole == grammar else self._checked(whole, field)

    def tool_calls(
        self,
        tools: Sequence[Tool],
        start: AnswerStart,
        *,
        parallel: bool,
        finish: Finish = _ONLY_CALLS,
    ) -> str:
        """Returns a grammar for one call in the model's format, or with `parallel`, one or more.

        For a `tool_choice` by name, pass that tool alone. `finish` can allow an answer instead of
        the calls. What cannot be enforced is refused only in a `strict` tool. Errors name `tools`.
        """
        if not tools:
            raise RequestError("tool_choice needs at least one of tools", param="tools")
        schemas = [_arguments_schema(tool) for tool in tools]
        for tool, schema in zip(tools, schemas, strict=True):
            if tool.strict:
                self._lark(f"start: {_json_rule(schema, 'tools')}", "tools")

        def rules(pairs: Iterable[tuple[Tool, JsonSchema]]) -> AnswerGrammar:
            grammar = self._answer_grammar(start, parallel=parallel)
            for tool, schema in pairs:
                grammar.add_tool(tool.name, schema, is_strict=bool(tool.strict))
            return grammar

        pairs = list(zip(tools, schemas, strict=True))
        _check_text(text := finish(rules(pairs)), "tools")
        try:
            return self._lark(text, "tools", is_strict=False)
        except RequestError:
            usable = [
                (tool, schema)
                if tool.strict or self._compiles(rules([(tool, schema)]).calls())
                else (tool, {"type": "object"})
                for tool, schema in pairs
            ]
            if usable == pairs:
                raise
        return self._lark(finish(rules(usable)), "tools", is_strict=False)

    def calls_or_json(self, schema: JsonSchema | str, field: str) -> Finish:
        """Returns the `finish` that allows an answer which fits `schema`."""
        self.json_schema(schema, field)
        return methodcaller("calls_or_json", _answer_schema(schema, field))

    def _answer_grammar(self, start: AnswerStart, *, parallel: bool) -> AnswerGrammar:
        def rules(tags: Sequence[str]) -> LarkRules:
            return LarkRules(tags, self._special_ids, partial(_json_rule, field="tools"))

        match start.format:
            case TaggedAnswer(reasoning, tools):
                answer_tags = reasoning.answer_tags if reasoning else ()
                return CallGrammar(tools, rules(tools.tags), answer_tags, parallel=parallel)
            case ChannelAnswer(channels):
                is_in_body = start.state is ReasoningState.OFF
                return ChannelGrammar(channels, rules(channels.tags), is_in_body=is_in_body)
        raise NotImplementedError(type(start.format))

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        """The tokens that llguidance never matches with text."""
        if isinstance(vocabulary := self.load_vocabulary(), str):
            return {}
        added = self._tokenizer.backend.get_added_tokens_decoder()
        return {
            token.content: token_id
            for token_id, token in added.items()
            if vocabulary.is_special_token(token_id)
        }

    def _compiles(self, text: str) -> bool:
        try:
            self._lark(text, "tools", is_strict=False)
        except RequestError:
            return False
        return True

    def _lark(self, text: str, field: str, *, is_strict: bool = True) -> str:
        _check_text(text, field)
        return self._checked(LLMatcher.grammar_from_lark(text), field, is_strict=is_strict)

    def _checked(self, grammar: str, field: str, *, is_strict: bool = True) -> str:
        if isinstance(vocabulary := self.load_vocabulary(), str):
            raise _cannot_enforce(field, vocabulary)
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise _cannot_enforce(field, matcher.get_error())
        for warning in matcher.get_grammar_warnings():
            if is_strict and not warning.startswith("Unknown format"):
                raise _cannot_enforce(field, warning)
        # Dead ends after the model's first free choice show only while it generates.
        matcher.consume_tokens(matcher.compute_ff_tokens())
        matcher.compute_bitmask()
        if matcher.is_error():
            is_dead_end = matcher.get_error().startswith("NoExtension")
            raise _cannot_enforce(
                field, "no text can meet it" if is_dead_end else matcher.get_error()
            )
        return grammar


def _cannot_enforce(field: str, reason: object) -> RequestError:
    first_lines = str(reason).partition("<state>")[0].strip()[:400]
    return RequestError(f"{field} cannot be enforced: {first_lines}", param=field)


def _check_text(text: str, field: str) -> None:
    try:
        size_bytes = len(text.encode())
    except UnicodeEncodeError as error:
        raise _cannot_enforce(field, "it holds a lone surrogate") from error
    if size_bytes > MAX_GRAMMAR_BYTES:
        raise _cannot_enforce(
            field, f"its grammar has {size_bytes:,} bytes; the limit is {MAX_GRAMMAR_BYTES:,}"
        )


def _parse_schema(text: str, field: str) -> JsonSchema:
    _check_text(text, field)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _cannot_enforce(field, f"it is not valid JSON: {error}") from error
    if not isinstance(schema, dict):
        raise _cannot_enforce(field, "a schema must be a JSON object")
    return schema


def _json_rule(schema: JsonSchema, field: str) -> str:
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS}, allow_nan=False)}"
    except (ValueError, RecursionError) as error:
        raise _cannot_enforce(field, error) from error


def _rewritten(schema: JsonSchema, field: str, *, is_lenient: bool = False) -> JsonSchema:
    try:
        return enforceable(schema, is_lenient=is_lenient)
    except RecursionError as error:
        raise _cannot_enforce(field, error) from error


def _answer_schema(schema: JsonSchema | str, field: str) -> JsonSchema:
    return _rewritten(_parse_schema(schema, field) if isinstance(schema, str) else schema, field)


def tool_schema(tool: Tool) -> JsonSchema:
    """Returns the schema of a tool's arguments, in the form that a grammar enforces."""
    schema = tool.parameters or _NO_PARAMETERS
    closed = _NO_PARAMETERS if _lists_every_parameter(schema) else {}
    return _rewritten({**closed, **schema}, "tools", is_lenient=not tool.strict)


def _arguments_schema(tool: Tool) -> JsonSchema:
    schema = tool_schema(tool)
    if schema.get("type", "object") != "object":
        raise _cannot_enforce("tools", f"the parameters of {tool.name!r} must have the type object")
    return {**schema, "type": "object"}


def _lists_every_parameter(schema: JsonSchema) -> bool:
    """Whether to forbid other properties. JSON Schema allows them, and models make them up."""
    names, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_KEYWORDS
        and isinstance(names, Mapping)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in names for name in required)
    )


def _from_gbnf(text: str, field: str) -> str:
    """Converts GBNF to Lark. The converter needs help with a leading `|` and with `\\u00e9`."""

    def unescape(escape: re.Match[str]) -> str:
        code = int(escape[1], 16) if escape[1] else None
        if code is None:
            return escape[0]
        return rf"\x{code:02x}" if code < 0x80 else chr(code)

    lines = [line.strip() for line in _GBNF_ESCAPE.sub(unescape, text).split("\n")]
    try:
        return gbnf_to_lark("\n".join(lines).replace("\n|", " |"))
    except Exception as error:  # the converter raises nothing narrower
        raise _cannot_enforce(field, error) from error
