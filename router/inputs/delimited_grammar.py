"""Derives from a JSON schema the Lark grammar of `DelimitedArguments`.

llguidance compiles schemas only to JSON. So objects, arrays and plain strings get rules here. A
value with any other limit is left to llguidance and written as JSON, which the parser also reads.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from router.inputs.json_schemas import JsonSchema, resolved, standalone
from router.inputs.lark_rules import LarkRules, Member, plain_strings, without
from router.inputs.tool_parameters import Parameter, parameters_of
from router.outputs.parsers.call_parser import OTHER_PARAMETERS
from router.outputs.parsers.tool_calls import DelimitedArguments

_INTEGER = "-?(0|[1-9][0-9]*)"
_SCALARS = {
    "null": '"null"',
    "boolean": '"true" | "false"',
    "integer": f"/{_INTEGER}/",
    "number": rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}
_ANY_KEY = r'/[^\s:,{}\[\]<"][^\n:,{}\[\]<"]*/'
_MAX_BRANCHES = 256  # of one value's unions, which can refer to themselves

# The keywords that llguidance enforces and that have no rules here: for any value, and by type.
_COMBINING = {"$ref", "allOf"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_LEFT_TO_JSON = {
    "null": set(),
    "boolean": set(),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "string": {"pattern", "format"},
    "array": {"prefixItems", "additionalItems"},
    "object": {"patternProperties", "minProperties", "maxProperties"},
}
_UNIONS = ("anyOf", "oneOf")  # a strict tool's `oneOf` is refused if its branches can overlap
_HAVE_RULES = {"type", "enum", "const", "minLength", "maxLength", "items", "minItems", "maxItems"}
_HAVE_RULES |= {"properties", "required", "additionalProperties", *_UNIONS}
_LIMITS = _HAVE_RULES.union(_COMBINING, *_LEFT_TO_JSON.values())


class DelimitedGrammar:
    """Adds the rules for the arguments of one tool."""

    def __init__(self, syntax: DelimitedArguments, rules: LarkRules, root: JsonSchema) -> None:
        self._syntax = syntax
        self._rules = rules
        self._root = root
        self._names: dict[str, str] = {}  # of the rules, by the JSON of their schemas
        self._undefined: list[tuple[str, JsonSchema]] = []

    def arguments(self) -> str:
        name = self._value(self._root)
        while self._undefined:  # and not by recursion, since references can be any number deep
            rule, schema = self._undefined.pop()
            self._rules.define(rule, " | ".join(self._alternatives(schema)))
        return name

    def _value(self, schema: object) -> str:
        limits = _limits(schema)
        if (key := json.dumps(limits)) not in self._names:
            self._names[key] = self._rules.reserve()
            self._undefined.append((self._names[key], limits))
        return self._names[key]

    def _alternatives(self, schema: JsonSchema) -> list[str]:
        """The lexer cannot follow two alternatives that start alike if one of them is JSON."""
        branches = [each for branch in self._branches(schema) for each in _by_type(branch)]
        as_json = [branch for branch in branches if _needs_json(branch)]
        if not branches or any(
            branch.get("type") not in (*_SCALARS, "string") for branch in as_json
        ):
            return [self._json(schema)]
        if any(branch["type"] in _SCALARS for branch in as_json):
            as_json = [each for each in branches if each in as_json or each["type"] in _SCALARS]
        own = [self._typed(branch) for branch in branches if branch not in as_json]
        return own + ([self._json({"anyOf": as_json})] if as_json else [])

    def _branches(self, schema: JsonSchema) -> list[JsonSchema]:
        """Returns the schemas of a union, or the one schema. It returns none if it cannot tell."""
        branches, waiting = list[JsonSchema](), [schema]
        for _ in range(_MAX_BRANCHES):
            node = _limits(resolved(waiting.pop(), self._root))
            if not (key := next((key for key in _UNIONS if key in node), None)):
                branches.append(node)
            elif isinstance(union := node.pop(key), list) and node.keys() <= {"type", "required"}:
                parts = (resolved(each, self._root) for each in union if each is not False)
                waiting += (_narrowed(part, node) for part in parts)
            else:
                return []
            if not waiting:
                return branches
        return []

    def _json(self, schema: JsonSchema) -> str:
        return self._rules.json(standalone(schema, self._root))

    def _typed(self, schema: JsonSchema) -> str:
        match schema["type"]:
            case "string":
                return self._string(plain_strings(schema))
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
            case name:
                return _SCALARS[name]

    def _string(self, texts: list[str]) -> str:
        rules, quote = self._rules, self._syntax.quote
        text = rules.terminal(f"({' | '.join(texts)}) & {without(quote)}")
        return f"{rules.text(quote)} {rules.text_before(text, quote)}"

    def _items(self, schema: JsonSchema) -> str:
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        if high == 0 or schema.get("items") is False:
            return ""
        item = self._value(schema.get("items"))
        more = f'("," {item}){{{max(low - 1, 0)},{"" if high is None else high - 1}}}'
        return f"({item} {'' if high == 1 else more}){'' if low else '?'}"

    def _members(self, schema: JsonSchema) -> str:
        """They are sorted by name, as the model has seen them in the prompt and in training."""
        parameters = sorted(parameters_of(schema), key=lambda each: each.name.lower())
        members = [Member(self._member(each), each.is_required) for each in parameters]
        if parameters and parameters[0].name == OTHER_PARAMETERS:
            return self._rules.repeated(members[0].expression, '","')
        return self._rules.members(members, '","')

    def _member(self, parameter: Parameter) -> str:
        key = self._rules.text(self._syntax.write_key(parameter.name))
        key = _ANY_KEY if parameter.name == OTHER_PARAMETERS else key
        return self._rules.rule(f'{key} ":" {self._value(parameter.schema)}')


def _limits(schema: object) -> dict[str, Any]:
    """Returns a schema without its annotations and unknown keywords."""
    given = schema if isinstance(schema, Mapping) else {}
    return {key: value for key, value in given.items() if key in _LIMITS}


def _narrowed(branch: JsonSchema, outer: JsonSchema) -> JsonSchema:
    """Adds the `type` and `required` that stand beside a union to one of its branches."""
    merged, lists = {**outer, **branch}, [each.get("required", []) for each in (outer, branch)]
    has_one_type = outer.get("type", merged.get("type")) == merged.get("type")
    if not (has_one_type and all(isinstance(each, list) for each in lists)):
        return {"allOf": [branch, outer]}
    return merged | {"required": lists[0] + lists[1]}


def _by_type(schema: JsonSchema) -> Iterator[JsonSchema]:
    """Splits a schema into one for each type that it allows."""
    declared = schema.get("type", [name for name in _LEFT_TO_JSON if name != "integer"])
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    for name in declared if isinstance(declared, list) else [declared]:
        if not isinstance(values, list):
            yield {**schema, "type": name}
        elif own := [value for value in values if _has_type(value, name)]:
            yield {**schema, "type": name} | ({} if "const" in schema else {"enum": own})


def _has_type(value: object, name: object) -> bool:
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    found = names.get(type(value))
    return name == found if found else name in ("integer", "number")


def _needs_json(schema: JsonSchema) -> bool:
    """Whether a schema of one type has a limit with no rule here, or is malformed."""
    name = schema["type"]
    if not isinstance(name, str) or name not in _LEFT_TO_JSON:
        return True
    if schema.keys() & (_COMBINING | _LEFT_TO_JSON[name]):
        return True
    if schema.keys() & {"enum", "const"}:
        return name != "string" or bool(schema.keys() & {"minLength", "maxLength"})
    counts = (schema.get(key, 0) for key in ("minItems", "maxItems"))
    is_odd = isinstance(schema.get("items"), list) or any(type(each) is not int for each in counts)
    return name == "array" and is_odd
