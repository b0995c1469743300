"""Reads the strings, objects and literals that calls are made of."""

import ast
import json
import re
import warnings

from router.outputs.parsers.reader import Parsing, Sink, TextReader
from router.outputs.parsers.tool_calls import to_json

ALL_BUT_STRING = frozenset({"object", "array", "number", "boolean", "null"})
ALL_TYPES = ALL_BUT_STRING | {"string"}

_IN_STRING = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_BETWEEN_STRINGS = re.compile(r'[^"{}<]*')
_BETWEEN_BRACKETS = re.compile(r"""[^"'()\[\]{},]*""")
_PLAIN_LITERAL = re.compile(
    r'\[.*\]|\{.*\}|"(?:[^"\\]|\\.)*+"|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?'
    r"|[Tt]rue|[Ff]alse|null|None",
    re.DOTALL,
)
_TYPE_BY_FIRST_CHARACTER = {
    '"': "string",
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}


def copy_object(reader: TextReader, sink: Sink) -> Parsing[bool]:
    """Copies a JSON object whose `{` has been read, and returns whether it was closed.

    If it is never closed, a tag ends it.
    """
    sink("{")
    depth = 1
    while depth:
        yield from reader.copy_run(_BETWEEN_STRINGS, sink)
        if (yield from reader.peek()) in ("", "<"):
            return False
        mark = yield from reader.take_any()
        sink(mark)
        if mark == '"':
            yield from copy_string(reader, sink)
        else:
            depth += 1 if mark == "{" else -1
    return True


def read_string(reader: TextReader) -> Parsing[str | None]:
    """Reads a JSON string and returns its value, or None if no valid one comes next."""
    if not (yield from reader.take_word('"')):
        return None
    pieces = ['"']
    yield from copy_string(reader, pieces.append)
    try:
        text: str = json.loads("".join(pieces), strict=False)
    except ValueError:
        return None
    return text


def read_literal(reader: TextReader) -> Parsing[str]:
    """Returns the text of a Python literal, up to the comma or bracket that ends it."""
    pieces: list[str] = []
    depth = 0
    while True:
        yield from reader.copy_run(_BETWEEN_BRACKETS, pieces.append)
        mark = yield from reader.peek()
        if not mark or (not depth and mark in ",)]}"):
            return "".join(pieces)
        pieces.append((yield from reader.take_any()))
        if mark in _IN_STRING:
            yield from copy_string(reader, pieces.append, mark)
        else:
            depth += (mark in "([{") - (mark in ")]}")


def literal_as_json(text: str) -> str | None:
    """Converts a JSON or Python literal to JSON. Returns None if the text is neither."""
    for convert in (_checked_json, _python_as_json):
        try:
            converted = convert(text.strip())
        except (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError):
            continue
        return converted.encode(errors="backslashreplace").decode()  # escapes lone surrogates
    return None


def held_object(text: str) -> str:
    """Returns the object that a text spells, `{}` for null or nothing, and otherwise ""."""
    held = literal_as_json(text.strip() or "null") or ""
    return "{}" if held == "null" else held if held.startswith("{") else ""


def as_arguments(text: str) -> str:
    """Returns the object that a text spells or that it holds as a string, or else the text."""
    literal = literal_as_json(text) or ""
    held = held_object(json.loads(literal) if literal.startswith('"') else text)
    return held or text


def _checked_json(text: str) -> str:
    """Returns the text itself, since a float would round its numbers, or overflow."""
    json.loads(text, parse_int=str, parse_constant=int)  # `int` refuses NaN and Infinity
    return text


def _python_as_json(text: str) -> str:
    with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes
        return json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)


def value_as_json(text: str, literal_types: frozenset[str], may_be_text: bool) -> str:
    """Converts a value that had no quotes to JSON: a literal of one of these types, or a string.

    Python reads much ordinary text as a literal, such as `1,000` or `5 # five`.
    """
    literal = literal_as_json(text)
    if may_be_text and not _PLAIN_LITERAL.fullmatch(text.strip()):
        literal = None
    return literal if literal and json_type(literal) in literal_types else to_json(text)


def json_type(text: str) -> str:
    """Returns the type of a valid JSON text. An integer is a number."""
    return _TYPE_BY_FIRST_CHARACTER.get(text[0], "number")


def copy_string(reader: TextReader, sink: Sink, quote: str = '"') -> Parsing[None]:
    """Copies the rest of a string whose opening quote has been read."""
    while True:
        yield from reader.copy_run(_IN_STRING[quote], sink)
        mark = yield from reader.take_any()
        sink(mark)
        if mark != "\\":
            return
        sink((yield from reader.take_any()))
