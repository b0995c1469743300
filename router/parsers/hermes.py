"""Hermes and Qwen: each call between `<tool_call>` tags, anywhere in the answer."""

from router.parsers.calls import ToolFormat, read_call
from router.parsers.output import Output
from router.parsers.reader import SPACE, Parsing, Reader

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def _read(reader: Reader, output: Output) -> Parsing[None]:
    while lead := (yield from reader.pass_until(_OPEN, output.content)):
        if (yield from read_call(reader, output, lead)):
            yield from reader.take_run(SPACE)
            yield from reader.take(_CLOSE)
            yield from reader.take_run(SPACE)


TOOLS = ToolFormat(_read, arguments_key="arguments", separator="\n", tags=(_OPEN, _CLOSE))
