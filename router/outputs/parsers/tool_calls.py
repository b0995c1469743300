"""What the tool formats share: a call is a JSON object with a name and arguments."""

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
    """How to read a model's calls, and how a grammar must write them to be read."""

    read: Callable[[TextReader, EventBuffer], Parsing[None]]
    arguments_key: str
    separator: str
    tags: tuple[str, ...] = ()
    """None, or the two that stand on lines of their own around a call. The parser must see them,
    even where the tokenizer calls them special tokens."""


def read_call(
    reader: TextReader, output: EventBuffer, lead: str, *, needs_arguments: bool = False
) -> Parsing[bool]:
    """Reads one call. If there is none, `lead` and what was read become content.

    A call starts once it has a name and its arguments have begun. It cannot be taken back, so
    arguments that then go wrong or are cut off are passed on as they are.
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
        yield from _pass_string(reader, seen.append)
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
                yield from _pass_object(reader, output.arguments)
                yield from reader.take_run(SPACE)
                yield from reader.take("}")
                return True
            yield from _pass_object(reader, early_arguments.append)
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


def _pass_object(reader: TextReader, sink: Sink) -> Parsing[None]:
    """Passes on an object whose `{` has been read. If it is left open, a tag ends it."""
    sink("{")
    depth = 1
    while depth:
        yield from reader.pass_run(_BETWEEN_STRINGS, sink)
        if (yield from reader.peek()) in ("", "<"):
            return
        mark = yield from reader.take_any()
        sink(mark)
        if mark == '"':
            yield from _pass_string(reader, sink)
        else:
            depth += 1 if mark == "{" else -1


def _pass_string(reader: TextReader, sink: Sink) -> Parsing[None]:
    """Passes on what follows a string's opening quote."""
    while True:
        yield from reader.pass_run(_IN_STRING, sink)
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
