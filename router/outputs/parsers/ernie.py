"""ERNIE 4.5's format: reasoning, then an answer that may be in `<response>` tags, then calls."""

from dataclasses import replace

from router.outputs.parsers import hermes
from router.outputs.parsers.reader import NEWLINES, Parsing, Sink, TextReader
from router.outputs.parsers.reasoning import THINK_TAGS

_OPEN, _CLOSE = "<response>", "</response>"


def _read_answer(reader: TextReader, sink: Sink) -> Parsing[None]:
    newlines = yield from reader.take_run(NEWLINES)
    if (yield from reader.take(_OPEN)):
        yield from reader.take_run(NEWLINES)
        yield from reader.copy_until(_CLOSE, sink)
        newlines = yield from reader.take_run(NEWLINES)
        if not (yield from reader.peek()):
            return
    sink(newlines)
    yield from reader.copy_rest(sink)


REASONING = replace(THINK_TAGS, read_answer=_read_answer, answer_tags=(_OPEN, _CLOSE))
TOOLS = hermes.TOOLS
