"""Parses a tool call, which in every format is a JSON object with a name and arguments."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from router.outputs.parsers.event_buffer import EventBuffer
from router.outputs.parsers.reader import SPACE, Parsing, Sink, TextReader

_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}<]*')


@dataclass(frozen=True)
class ToolFormat:
    """A model's syntax for tool calls: how to parse them, and how a grammar must write them."""

    read: Callable[[TextReader, EventBuffer], Parsing[None]]
    arguments_key: str
    separator: str
    # The opening and closing tags, each on its own line, or none. The parser must see them even
    # if they are special tokens.
    tags: tuple[str, ...] = ()


def read_call(
    reader: TextReader, output: EventBuffer, lead: str, *, needs_arguments: bool = False
) -> Parsing[bool]:
    """Reads one call, and returns whether there was one. If not, the text becomes content.

    `lead` is what the caller has already consumed, such as the opening tag. A call is emitted once
    it has a name and its arguments have begun. It cannot be taken back, so arguments that turn out
    malformed or cut off are passed on as they are.
    """
    seen = [lead]

    def punctuation(mark: str) -> Parsing[bool]:
        seen.append((yield from reader.take_run(SPACE)))
        seen.append((yield from reader.take(mark)))
        return bool(seen[-1])

    def string() -> Parsing[str | None]:
        if not (yield from punctuation('"')):
            return None
        start = len(seen) - 1
        yield from _copy_string(reader, seen.append)
        return _decode("".join(seen[start:]))

    name: str | None = None
    early_arguments: list[str] = []
    has_member = yield from punctuation("{")
    while has_member and (key := (yield from string())) and (yield from punctuation(":")):
        if key == "name" and not name:
            name = yield from string()
        elif key in ("arguments", "parameters") and not early_arguments:
            if not (yield from punctuation("{")):
                break
            if name:
                output.start_call(name)
                yield from _copy_object(reader, output.arguments)
                yield from reader.take_run(SPACE)
                yield from reader.take("}")
                return True
            yield from _copy_object(reader, early_arguments.append)
            seen.append("".join(early_arguments).removeprefix("{"))
        elif key != "type" or (yield from string()) != "function":
            break
        if name and (early_arguments or not needs_arguments) and (yield from punctuation("}")):
            output.start_call(name)
            output.arguments("".join(early_arguments) or "{}")
            return True
        has_member = yield from punctuation(",")
    output.content("".join(seen))
    return False


def _copy_object(reader: TextReader, sink: Sink) -> Parsing[None]:
    """Copies a JSON object whose `{` has been read. If it is never closed, a tag ends it."""
    sink("{")
    depth = 1
    while depth:
        yield from reader.copy_run(_BETWEEN_STRINGS, sink)
        if (yield from reader.peek()) in ("", "<"):
            return
        mark = yield from reader.take_any()
        sink(mark)
        if mark == '"':
            yield from _copy_string(reader, sink)
        else:
            depth += 1 if mark == "{" else -1


def _copy_string(reader: TextReader, sink: Sink) -> Parsing[None]:
    """Copies the rest of a JSON string whose opening quote has been read."""
    while True:
        yield from reader.copy_run(_IN_STRING, sink)
        mark = yield from reader.take_any()
        sink(mark)
        if mark != "\\":
            return
        sink((yield from reader.take_any()))


def _decode(literal: str) -> str | None:
    try:
        text: str = json.loads(literal)
    except ValueError:
        return None
    return text if text.isprintable() else None  # an escape can spell a lone surrogate
