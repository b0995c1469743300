"""Decides which grammar constrains an answer, and whether tool calls are parsed from it."""

from typing import NamedTuple

from baton.core.errors import RequestError
from baton.sandbox.fork_server import set_current_field
from router.inputs.grammars import GrammarBuilder
from router.inputs.request import Constraint, ConstraintKind, GenerationRequest, NamedToolChoice
from router.outputs.parsers.formats import DEFAULT_TOOL_FORMAT
from router.outputs.parsers.tool_calls import ToolFormat


class OutputStructure(NamedTuple):
    """The grammar that an answer must follow, if any, and whether it may hold tool calls."""

    grammar: str | None = None
    field: str | None = None  # that asked for the grammar
    parses_tool_calls: bool = False


def output_structure(
    request: GenerationRequest, grammars: GrammarBuilder, tool_format: ToolFormat | None
) -> OutputStructure:
    """Builds the grammar for a forced tool call, or else for the request's constraint."""
    tools, choice = request.conversation.tools if request.conversation else (), request.tool_choice
    if choice in ("none", "auto"):
        parses_tool_calls = choice == "auto" and bool(tools)
        if parses_tool_calls and tool_format is None:
            raise RequestError(
                "tool_choice 'auto', the default with tools, needs --tool-call-parser",
                param="tool_choice",
            )
        if not (constraint := request.constraint):
            return OutputStructure(parses_tool_calls=parses_tool_calls)
        return OutputStructure(_grammar(constraint, grammars), constraint.field, parses_tool_calls)

    if isinstance(choice, NamedToolChoice):
        tools = [tool for tool in tools if tool.name == choice.name][:1]
    if not tools:
        raise RequestError("tool_choice asks for a tool that is not in tools", param="tool_choice")
    set_current_field("tools")
    parallel = request.parallel_tool_calls and choice == "required"
    grammar = grammars.tool_calls(tools, tool_format or DEFAULT_TOOL_FORMAT, parallel=parallel)
    return OutputStructure(grammar, "tools", parses_tool_calls=True)


def _grammar(constraint: Constraint, grammars: GrammarBuilder) -> str:
    kind, value, field = constraint
    set_current_field(field)
    match kind:
        case ConstraintKind.JSON_SCHEMA:
            return grammars.json_schema(value, field)
        case ConstraintKind.REGEX:
            return grammars.regex(value, field)
        case ConstraintKind.CHOICE:
            return grammars.choice(value, field)
        case ConstraintKind.GRAMMAR:
            return grammars.grammar(value, field)
