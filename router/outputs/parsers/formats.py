"""The formats that `--reasoning-parser` and `--tool-call-parser` name."""

from dataclasses import replace

from baton.core.settings import ReasoningParser, ToolCallParser
from router.outputs.parsers import ernie, hermes, llama3_json
from router.outputs.parsers.reasoning import THINK_TAGS

REASONING_FORMATS = {
    ReasoningParser.QWEN3: THINK_TAGS,
    ReasoningParser.DEEPSEEK_R1: THINK_TAGS,
    ReasoningParser.ERNIE: ernie.REASONING,
}
TOOL_FORMATS = {
    ToolCallParser.HERMES: hermes.TOOLS,
    ToolCallParser.LLAMA3_JSON: llama3_json.TOOLS,
    ToolCallParser.ERNIE: ernie.TOOLS,
}

# The format in which a grammar forces calls when no `--tool-call-parser` is set.
DEFAULT_TOOL_FORMAT = replace(llama3_json.TOOLS, arguments_key="arguments", separator="\n")
