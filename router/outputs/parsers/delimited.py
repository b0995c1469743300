"""Converts `DelimitedArguments` to JSON, as their text arrives."""

import re

from router.outputs.parsers.reader import SPACE, Parsing, Sink, TextReader
from router.outputs.parsers.tool_calls import BARE_KEY_RUN, to_json
from router.outputs.parsers.values import ALL_BUT_STRING, copy_string, value_as_json

_BARE_VALUE_RUN = re.compile(r"[^,\]}<]*")
_CLOSING = {"{": "}", "[": "]"}


def copy_delimited_object(reader: TextReader, quote: str, sink: Sink) -> Parsing[bool]:
    """Copies as JSON an object whose `{` has been read, and returns whether it was closed.

    Keys and values may be in JSON's own spelling too, which a grammar demands for some schemas.
    """
    sink("{")
    closings, comma = ["}"], ""
    while closings:
        if (yield from reader.take_word(closings[-1])):
            sink(closings.pop())
            comma = ", "
            continue
        if (yield from reader.take(",")):
            continue
        mark = yield from reader.peek()
        if mark in ("", "<", "]", "}") and not (yield from reader.is_next(quote)):
            return False
        sink(comma)
        if closings[-1] == "}" and not (yield from _copy_key(reader, quote, sink)):
            return False
        yield from reader.take_run(SPACE)
        if (mark := (yield from reader.peek())) in _CLOSING:
            sink((yield from reader.take(mark)))
            closings.append(_CLOSING[mark])
            comma = ""
        else:
            yield from _copy_scalar(reader, quote, sink)
            comma = ", "
    return True


def _copy_key(reader: TextReader, quote: str, sink: Sink) -> Parsing[bool]:
    """Copies a key, and returns whether its colon came."""
    if not (yield from _copy_quoted(reader, quote, sink)):
        sink(to_json((yield from reader.take_run(BARE_KEY_RUN)).strip()))
    if has_colon := bool((yield from reader.take_word(":"))):
        sink(": ")
    return has_colon


def _copy_scalar(reader: TextReader, quote: str, sink: Sink) -> Parsing[None]:
    if (yield from _copy_quoted(reader, quote, sink)):
        return
    text = yield from reader.take_run(_BARE_VALUE_RUN)
    if (yield from reader.take(quote)):  # models leave out the first quote of a string
        sink(to_json(text))
    elif (yield from reader.peek()):
        sink(value_as_json(text.strip(), ALL_BUT_STRING, may_be_text=True))
    else:
        sink(text)  # it is cut off


def _copy_quoted(reader: TextReader, quote: str, sink: Sink) -> Parsing[bool]:
    """Streams a string, if one comes next. One that is cut off stays open."""

    def escape(text: str) -> None:
        sink(to_json(text)[1:-1])

    if (yield from reader.take(quote)):
        sink('"')
        if ending := (yield from reader.copy_until(quote, escape)):
            escape(ending.removesuffix(quote))
            sink('"')
        return True
    if (yield from reader.take('"')):
        sink('"')
        yield from copy_string(reader, sink)
        return True
    return False
