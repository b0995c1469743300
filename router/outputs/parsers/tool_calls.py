"""Describes a format of tool calls as data.

The parser (`call_parser`), the grammar (`router.inputs.call_grammar`) and the text of past calls
all follow from one description. Its texts are exactly what the model's template writes. The grammar
demands their white space, and the parser accepts any.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class JsonCall:
    """A call that is one JSON object, with the name and the arguments as members."""

    arguments_key: str = "arguments"


@dataclass(frozen=True)
class JsonArguments:
    """Arguments that are one JSON object."""


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments that are each in tags. A string has no quotes, and any other value is JSON."""

    before_key: str
    before_value: str
    after_value: str
    # If given, one of them follows `before_value`: the first for a string, the second for JSON.
    type_marks: tuple[str, str] | None = None

    def write(self, key: str, value: object) -> str:
        mark = self.type_marks[not isinstance(value, str)] if self.type_marks else ""
        text = value if isinstance(value, str) else to_json(value)
        return f"{self.before_key}{key}{self.before_value}{mark}{text}{self.after_value}"


@dataclass(frozen=True)
class KeywordArguments:
    """Python's keyword arguments, whose values are literals."""


@dataclass(frozen=True)
class DelimitedArguments:
    """An object like JSON's, but keys are bare and sorted, and a string is raw between two tags."""

    quote: str

    def write(self, value: object) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, Mapping):
            keys = sorted(value, key=str.lower)
            members = (f"{self.write_key(key)}:{self.write(value[key])}" for key in keys)
            return "{" + ",".join(members) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.write, value)) + "]"
        return to_json(value)

    def write_key(self, key: str) -> str:
        return key if BARE_KEY_RUN.fullmatch(key) and key == key.strip() else self.write(key)


@dataclass(frozen=True)
class NamedCall:
    """A call that is a bare name, and then the arguments."""

    after_name: str
    arguments: JsonArguments | TaggedArguments | KeywordArguments | DelimitedArguments
    id_mark: str = ""  # after the name, it may start an id, which Baton replaces with its own
    is_numbered: bool = False  # the id is always there, and counts the calls

    @cached_property
    def name_run(self) -> re.Pattern[str]:
        """Matches the characters that a name can have."""
        return re.compile(rf'[^\s<>\[\](){{}}"{re.escape(self.id_mark[:1])}]*')


@dataclass(frozen=True)
class ToolFormat:
    """A model's syntax for tool calls."""

    call: JsonCall | NamedCall
    around_call: tuple[str, str] = ("", "")
    separator: str = ""
    around_calls: tuple[str, str] = ("", "")
    # The parts that may be tokens of their own. The parser sees them even if they are special.
    tags: tuple[str, ...] = ()
    optional_prefix: str = ""  # a tag that the model may write before the calls
    optional_suffix: str = ""  # and one that it may write after them
    trigger_alias: str = ""  # plain text that may stand for the trigger, at the answer's start
    stop_tags: tuple[str, ...] = ()  # tokens with which the model asks for the calls' results
    moves_text: bool = False  # its template puts a message's text after the calls' results

    @cached_property
    def trigger(self) -> str:
        """The tag that starts calls anywhere in an answer. With none, they must come first."""
        opening = self.around_calls[0] + self.around_call[0]
        return next((tag for tag in self.tags if opening.startswith(tag)), "")

    @property
    def has_tagged_arguments(self) -> bool:
        return isinstance(self.call, NamedCall) and isinstance(self.call.arguments, TaggedArguments)

    def pieces(self, text: str) -> list[str]:
        """Splits a text into tags, runs of white space, and what lies between them."""
        return [piece for piece in self._boundary.split(text) if piece]

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """Returns the text of calls, which are pairs of a name and arguments."""
        return self._framed(self._write_call(*call, index) for index, call in enumerate(calls))

    def example(self) -> str:
        """Returns a call with placeholders, which shows a model the format."""
        call = self.call
        if isinstance(call, JsonCall):
            body = f'{{"name": <its name>, "{call.arguments_key}": <a JSON object>}}'
        else:
            body = self._write_call("NAME", {"PARAMETER": "VALUE"}, 0)
        return self._framed([body])

    @cached_property
    def _boundary(self) -> re.Pattern[str]:
        return tag_boundary(self.tags)

    def _framed(self, bodies: Iterable[str]) -> str:
        calls = self.separator.join(body.join(self.around_call) for body in bodies)
        return calls.join(self.around_calls)

    def _write_call(self, name: str, arguments: object, index: int) -> str:
        call = self.call
        if isinstance(call, JsonCall):
            return to_json({"name": name, call.arguments_key: arguments})
        head = name + (f"{call.id_mark}{index}" if call.is_numbered else "") + call.after_name
        members = arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
        match call.arguments:
            case JsonArguments():
                return head + to_json(arguments)
            case KeywordArguments():
                return head + ", ".join(f"{key}={to_json(item)}" for key, item in members.items())
            case TaggedArguments() as syntax:
                return head + "".join(syntax.write(key, item) for key, item in members.items())
            case DelimitedArguments() as delimited:
                return head + delimited.write(members)


# Match the characters that an argument's name can have.
TAGGED_KEY_RUN = re.compile(r'[^<>"\n]*')
KEYWORD_RUN = re.compile(r"[\w$.-]*")
BARE_KEY_RUN = re.compile(r'[^:,{}\[\]<"]*')


def tag_boundary(tags: Iterable[str]) -> re.Pattern[str]:
    """Returns the pattern that splits a text at tags and at white space, and keeps both."""
    return re.compile("(" + "|".join([*map(re.escape, tags), r"[ \n]+"]) + ")")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
