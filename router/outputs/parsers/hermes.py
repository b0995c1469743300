"""The tool format of Hermes and Qwen: calls in `<tool_call>` tags, anywhere in the answer."""

from router.outputs.parsers.event_buffer import EventBuffer
from router.outputs.parsers.reader import SPACE, Parsing, TextReader
from router.outputs.parsers.tool_calls import ToolFormat, read_call

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def _read(reader: TextReader, output: EventBuffer) -> Parsing[None]:
    while lead := (yield from reader.copy_until(_OPEN, output.content)):
        if (yield from read_call(reader, output, lead)):
            yield from reader.take_run(SPACE)
            yield from reader.take(_CLOSE)
            yield from reader.take_run(SPACE)


TOOLS = ToolFormat(_read, arguments_key="arguments", separator="\n", tags=(_OPEN, _CLOSE))
