"""Collects the rules of a Lark grammar.

llguidance's lexer takes the longest match and never goes back. So literals are split wherever two
alternatives may part, and free text is one terminal together with the tag that ends it.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from router.inputs.json_schemas import JsonSchema
from router.outputs.parsers.tool_calls import tag_boundary

ANY_TEXT = "/(?s:.*)/"


class Member(NamedTuple):
    """The expression for one argument or property."""

    expression: str
    is_required: bool


class LarkRules:
    """Names rules and terminals, and returns the expressions that refer to them."""

    def __init__(
        self,
        tags: Sequence[str],
        special_ids: Mapping[str, int],
        json_rule: Callable[[JsonSchema], str],
    ) -> None:
        """Text never matches a token in `special_ids`, so such `tags` are written by id."""
        self._special_ids = special_ids
        self._boundary = tag_boundary(tags)
        tokens = [re.escape(tag) for tag in tags if tag in special_ids]
        self._special_tag = re.compile(f"({'|'.join(tokens) or '(?!)'})")
        self._json_rule = json_rule
        self._names: dict[str, str] = {}  # by their definitions
        self._definitions: dict[str, str] = {}  # by their names

    def rule(self, definition: str) -> str:
        return self._named("r", definition)

    def terminal(self, definition: str) -> str:
        return self._named("T", definition)

    def reserve(self) -> str:
        """Returns the name of a rule that `define` completes later, so that it can recurse."""
        name = f"r{len(self._definitions)}"
        self._definitions[name] = ""
        return name

    def define(self, name: str, definition: str) -> None:
        self._definitions[name] = definition

    def json(self, schema: JsonSchema) -> str:
        return self.rule(self._json_rule(schema))  # so that each `$ref` keeps its own root

    def token(self, tag: str) -> str:
        """Returns the expression for a special token, or "" if the tag is none."""
        return f"<[{self._special_ids[tag]}]>" if tag in self._special_ids else ""

    def text(self, text: str) -> str:
        return " ".join(
            self.token(piece) or json.dumps(piece)
            for word in self._boundary.split(text)
            for piece in ([word] if word in self._special_ids else self._special_tag.split(word))
            if piece
        )

    def text_before(self, text: str, ending: str) -> str:
        """Returns the expression for the terminal `text`, and then the literal `ending`."""
        plain = self._special_tag.split(ending)[0]
        joined = self.terminal(f"{text} {json.dumps(plain)}") if plain else text
        return f"{joined} {self.text(ending.removeprefix(plain))}"

    def members(self, members: Sequence[Member], separator: str) -> str:
        """Returns the expression for the members in this order. Optional ones may be left out."""
        # `first` is the remaining members if none has been written, and `rest` if one has.
        first = rest = ""
        for member, is_required in reversed(members):
            if is_required:
                first, rest = f"{member} {rest}", f"{separator} {member} {rest}"
            else:
                first = f"{member} {rest} | {first}" if first else f"({member} {rest})?"
                rest = f"({separator} {member})? {rest}"
            first, rest = self.rule(first), self.rule(rest)
        return first

    def repeated(self, member: str, separator: str) -> str:
        """Returns the expression for any number of members."""
        return f"({member} ({separator} {member})*)?"

    def lark(self, start: str) -> str:
        rules = (f"{name}: {definition}" for name, definition in self._definitions.items())
        return "\n".join([f"start: {start}", *rules])

    def _named(self, prefix: str, definition: str) -> str:
        name = self._names.setdefault(definition, f"{prefix}{len(self._definitions)}")
        self._definitions[name] = definition
        return name


def without(*tags: str) -> str:
    """Returns the expression for any text that holds none of `tags`."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(json.dumps, tags))}) {ANY_TEXT})"


def plain_strings(schema: JsonSchema) -> list[str]:
    """Returns the expressions for the strings that a schema allows, without their quotes."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values:
        return [json.dumps(value) for value in values if isinstance(value, str)]
    if schema.get("type") == "null":
        return []
    low, high = (
        bound if type(bound := schema.get(key)) is int else "" for key in ("minLength", "maxLength")
    )
    return [f"/(?s:.{{{low or 0},{high}}})/"]
