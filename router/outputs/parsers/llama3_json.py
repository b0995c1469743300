"""Llama 3's tool format: the answer starts with the calls, as bare JSON objects."""

import re

from router.outputs.parsers.event_buffer import EventBuffer
from router.outputs.parsers.reader import SPACE, Parsing, TextReader
from router.outputs.parsers.tool_calls import ToolFormat, read_call

_SEPARATORS = re.compile(r"[;, \t\r\n]*")


def _read(reader: TextReader, output: EventBuffer) -> Parsing[None]:
    lead = yield from reader.take_run(SPACE)
    lead += yield from reader.take("<|python_tag|>")
    # With no tag to mark a call, `{"name": "Ada"}` is just an answer.
    while (yield from read_call(reader, output, lead, needs_arguments=True)):
        lead = yield from reader.take_run(_SEPARATORS)
        if not (yield from reader.peek()):
            return
    yield from reader.copy_rest(output.content)


TOOLS = ToolFormat(_read, arguments_key="parameters", separator="; ")
