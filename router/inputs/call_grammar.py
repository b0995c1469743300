"""Derives from a `ToolFormat` the Lark grammar of its calls."""

import json
import re
from collections.abc import Iterator, Sequence

from router.inputs.answer_grammar import AnswerGrammar, cannot_write
from router.inputs.delimited_grammar import DelimitedGrammar
from router.inputs.json_schemas import ANNOTATIONS, JsonSchema, relocated, resolved, standalone
from router.inputs.lark_rules import ANY_TEXT, LarkRules, Member, plain_strings, without
from router.inputs.tool_parameters import Parameter, parameters_of
from router.outputs.parsers.call_parser import OTHER_PARAMETERS
from router.outputs.parsers.tool_calls import (
    KEYWORD_RUN,
    TAGGED_KEY_RUN,
    DelimitedArguments,
    JsonArguments,
    JsonCall,
    KeywordArguments,
    NamedCall,
    TaggedArguments,
    ToolFormat,
    to_json,
)

_BLANK_LINES = r"/\n{1,3}/?"  # a model that has been reasoning leaves some first
_JSON_HEAD = '{"name":'
_JSON_CALL_STARTS = r'\{\s*"(name|type|id|arguments|parameters)"'
_ANY_KEY = r"/[\w$.-]+/"
_LISTING_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}  # Qwen3-Coder's, too


class CallGrammar(AnswerGrammar):
    """The grammar of an answer in which tags, or the answer's start, mark the calls."""

    def __init__(
        self,
        tool_format: ToolFormat,
        rules: LarkRules,
        answer_tags: Sequence[str],
        *,
        parallel: bool,
    ) -> None:
        self._format = tool_format
        self._rules = rules
        self._text, self._rule = rules.text, rules.rule
        self._answer_tags = answer_tags
        self._parallel = parallel
        self._tools: list[str] = []  # the rule of each
        self._schemas: list[tuple[str, JsonSchema]] = []

    def add_tool(self, name: str, schema: JsonSchema, *, is_strict: bool) -> None:
        call = self._format.call
        self._schemas.append((name, schema))
        if isinstance(call, JsonCall):
            head = f' {to_json(name)}, "{call.arguments_key}": '
            self._tools.append(self._rule(f'{json.dumps(head)} {self._rules.json(schema)} "}}"'))
            return
        if not (name and name.isprintable() and call.name_run.fullmatch(name)):
            raise cannot_write(f"the name {name[:200]!r}")
        head = self._text(name + call.after_name)
        if call.is_numbered:
            number = f"{self._text(name + call.id_mark)} /[0-9]{{1,4}}/"
            head = f"{number} {self._text(call.after_name)}"
        elif call.id_mark:
            own_id = f"({self._text(call.id_mark)} /[A-Za-z0-9]{{9}}/)?"
            head = f"{self._text(name)} {own_id} {self._text(call.after_name)}"
        self._tools.append(self._rule(f"{head} {self._arguments(call, name, schema, is_strict)}"))

    def calls(self) -> str:
        return self._rules.lark(f"{_BLANK_LINES} {self._calls()}")

    def text_in(self, grammar: str) -> str:
        return grammar

    def calls_or_json(self, schema: JsonSchema) -> str:
        call = self._format.call
        if self._format.trigger or not isinstance(call, JsonCall):
            return self._rules.lark(
                f"{_BLANK_LINES} ({self._calls()} | {self._rules.json(schema)})"
            )
        # A bare call starts as the answer does, and only one schema can tell the two apart.
        branches = [relocated(schema, "#/anyOf/0")]
        for name, arguments in self._schemas:
            pointer = f"#/anyOf/{len(branches)}/properties/{call.arguments_key}"
            members = {"name": {"const": name}, call.arguments_key: relocated(arguments, pointer)}
            closed = {"type": "object", "required": list(members), "additionalProperties": False}
            branches.append({"properties": members} | closed)
        return self._rules.lark(f"{_BLANK_LINES} {self._rules.json({'anyOf': branches})}")

    def text_then_calls(self) -> str:
        trigger, alias = self._format.trigger, self._format.trigger_alias
        no_alias = f" & ~({json.dumps(alias)} {ANY_TEXT})" if alias else ""
        text = self._rules.terminal(without(trigger) + no_alias if trigger else self._no_call())
        ids = list(filter(None, map(self._rules.token, self._answer_tags)))
        lead = f"({text}? ({' | '.join(ids)}))*" if ids else ""
        if not trigger:
            start = self._bare_start()
            head = self._rules.terminal(rf"/\n{{0,3}}/ {json.dumps(start)}")
            return self._rules.lark(
                f"{lead} {text}? | {self._prefix()} {head} {self._calls(start)}"
            )
        opening = self._rules.text_before(text, trigger)
        if alias:
            opening = f"({opening} | {json.dumps(alias)})"
        return self._rules.lark(f"{lead} ({text}? | {opening} {self._calls(after=trigger)})")

    def _bare_start(self) -> str:
        """Returns how calls start in a format that has no tag."""
        return (
            _JSON_HEAD if isinstance(self._format.call, JsonCall) else self._format.around_calls[0]
        )

    def _no_call(self) -> str:
        """Returns the expression for text that the parser cannot take for a call with no tag."""
        start = self._bare_start()
        starts = _JSON_CALL_STARTS if start == _JSON_HEAD else re.escape(start)
        return rf"{ANY_TEXT} & ~/\s*({starts}|{re.escape(self._format.optional_prefix)})(?s:.*)/"

    def _prefix(self) -> str:
        return self._optional_token(self._format.optional_prefix)

    def _optional_token(self, tag: str) -> str:
        return f"{token}?" if (token := self._rules.token(tag)) else ""

    def _calls(self, after: str = "") -> str:
        """Returns the expression for the calls, less the text `after`, which was matched before."""
        tools = self._format
        (opening, closing), (call_opening, call_closing) = tools.around_calls, tools.around_call
        head = json.dumps(_JSON_HEAD) if isinstance(tools.call, JsonCall) else ""
        rest = f"{self._rule(' | '.join(self._tools))} {self._text(call_closing)}"
        more = f"({self._text(tools.separator)} {self._text(call_opening)} {head} {rest})*"
        return " ".join(
            [
                "" if after else self._prefix(),
                self._text((opening + call_opening).removeprefix(after)),
                "" if after == _JSON_HEAD else head,
                rest,
                more if self._parallel else "",
                self._text(closing),
                r'"\n"?' if tools.trigger else self._optional_token(tools.optional_suffix),
            ]
        )

    def _arguments(self, call: NamedCall, tool: str, schema: JsonSchema, is_strict: bool) -> str:
        syntax = call.arguments
        if isinstance(syntax, JsonArguments):
            return self._rules.json(schema)
        if isinstance(syntax, DelimitedArguments):
            return DelimitedGrammar(syntax, self._rules, schema).arguments()
        if is_strict and (others := sorted(resolved(schema, schema).keys() - _LISTING_KEYWORDS)):
            raise cannot_write(f"{others[0][:200]!r} at the top of the schema of {tool[:200]!r}")
        separator = self._text(", ") if isinstance(syntax, KeywordArguments) else ""
        parameters = parameters_of(schema)
        members = [
            Member(self._rule(self._argument(syntax, each, schema)), each.is_required)
            for each in parameters
        ]
        if parameters and parameters[0].name == OTHER_PARAMETERS:
            return self._rules.repeated(members[0].expression, separator)
        return self._rules.members(members, separator)

    def _argument(
        self, syntax: TaggedArguments | KeywordArguments, parameter: Parameter, root: JsonSchema
    ) -> str:
        name, is_tagged = parameter.name, isinstance(syntax, TaggedArguments)
        if not (TAGGED_KEY_RUN if is_tagged else KEYWORD_RUN).fullmatch(name):
            raise cannot_write(f"the parameter {name[:200]!r}")
        if isinstance(syntax, KeywordArguments):
            key = _ANY_KEY if name == OTHER_PARAMETERS else json.dumps(name)
            return f'{key} "=" {self._literal(parameter, root)}'
        head = self._text(syntax.before_key + name + syntax.before_value)
        if name == OTHER_PARAMETERS:
            head = f"{self._text(syntax.before_key)} {_ANY_KEY} {self._text(syntax.before_value)}"
        return f"{head} ({' | '.join(self._tagged_values(syntax, parameter, root))})"

    def _tagged_values(
        self, syntax: TaggedArguments, parameter: Parameter, root: JsonSchema
    ) -> Iterator[str]:
        """Yields the ways to write a value, each with the tag that ends it."""
        string_mark, json_mark = map(self._text, syntax.type_marks or ("", ""))
        if not parameter.is_text or (json_mark and parameter.literal_types):
            yield f"{json_mark} {self._literal(parameter, root)} {self._text(syntax.after_value)}"
        if parameter.is_text:
            nulls = [] if json_mark or "null" not in parameter.types else ['"null"', '"None"']
            strings = [each for branch in parameter.branches for each in plain_strings(branch)]
            tag, ending = syntax.after_value.strip(), syntax.after_value.rstrip()
            text = self._rules.terminal(f"({' | '.join(strings + nulls)}) & {without(tag)}")
            rest = self._text(syntax.after_value.removeprefix(ending))
            yield f"{string_mark} {self._rules.text_before(text, ending)} {rest}"

    def _literal(self, parameter: Parameter, root: JsonSchema) -> str:
        """Returns the expression for a value in JSON, or for a constant in Python's spelling."""
        constants = [
            spelling
            for name, spelling in _PYTHON_CONSTANTS.items()
            if any(_allows_every(branch, name) for branch in parameter.branches)
        ]
        return f"({' | '.join([self._rules.json(standalone(parameter.schema, root)), *constants])})"


def _allows_every(schema: JsonSchema, type_name: str) -> bool:
    """Whether the schema allows every value of a type."""
    declared = schema.get("type", type_name)
    is_allowed = type_name in (declared if isinstance(declared, list) else [declared])
    return is_allowed and schema.keys() <= ANNOTATIONS | {"type"}
