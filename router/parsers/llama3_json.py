"""Llama 3: an answer that calls tools starts with the calls, as bare JSON objects."""

import re

from router.parsers.calls import ToolFormat, read_call
from router.parsers.output import Output
from router.parsers.reader import SPACE, Parsing, Reader

_SEPARATORS = re.compile(r"[;, \t\r\n]*")


def _read(reader: Reader, output: Output) -> Parsing[None]:
    lead = yield from reader.take_run(SPACE)
    lead += yield from reader.take("<|python_tag|>")
    # With no tag to mark a call, `{"name": "Ada"}` is just an answer.
    while (yield from read_call(reader, output, lead, needs_arguments=True)):
        lead = yield from reader.take_run(_SEPARATORS)
        if not (yield from reader.peek()):
            return
    yield from reader.pass_rest(output.content)


TOOLS = ToolFormat(_read, arguments_key="parameters", separator="; ")
