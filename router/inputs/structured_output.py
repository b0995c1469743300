"""Decides which grammar constrains an answer, and whether tool calls are parsed from it."""

from collections.abc import Sequence
from operator import methodcaller
from typing import NamedTuple

from baton.core.errors import RequestError
from baton.sandbox.fork_server import set_current_field
from router.inputs.conversation import Tool
from router.inputs.grammars import AnswerStart, GrammarBuilder, tool_schema
from router.inputs.request import Constraint, ConstraintKind, GenerationRequest, NamedToolChoice
from router.inputs.tool_parameters import parameters_of
from router.outputs.parsers.call_parser import CallOptions

_ANY_OBJECT = {"type": "object"}


class OutputStructure(NamedTuple):
    """The grammar that an answer must follow, if any, and how to parse its tool calls."""

    grammar: str | None = None
    field: str | None = None  # that asked for the grammar
    calls: CallOptions | None = None  # None parses no calls


def output_structure(
    request: GenerationRequest,
    grammars: GrammarBuilder,
    start: AnswerStart | None,
    *,
    has_tool_parser: bool,
) -> OutputStructure:
    """Builds the grammar for the request's tool calls, for its constraint, or for either.

    `start` is None if the request is no chat.
    """
    tools, choice = request.conversation.tools if request.conversation else (), request.tool_choice
    if (allowed := request.allowed_tools) is not None:
        if unknown := allowed - {tool.name for tool in tools}:
            reason = f"tool_choice allows {min(unknown)!r}, which is not in tools"
            raise RequestError(reason, param="tool_choice")
        tools = [tool for tool in tools if tool.name in allowed]
    if choice == "auto" and tools and start:
        if not has_tool_parser:
            raise RequestError(
                "tool_choice 'auto', the default with tools, needs a --tool-call-parser, and this "
                "server has none; name the model's format with that flag, or force a call",
                param="tool_choice",
            )
        return _optional_calls(request, tools, grammars, start)
    if choice in ("none", "auto"):
        if not (constraint := request.constraint):
            return OutputStructure()
        return OutputStructure(_grammar(constraint, grammars, start), constraint.field)

    if isinstance(choice, NamedToolChoice):
        tools = [tool for tool in tools if tool.name == choice.name][:1]
    if not (tools and start):
        raise RequestError("tool_choice asks for a tool that is not in tools", param="tool_choice")
    set_current_field("tools")
    parallel = request.parallel_tool_calls and choice == "required"
    grammar = grammars.tool_calls(tools, start, parallel=parallel)
    return OutputStructure(grammar, "tools", _call_options(tools, start))


def _optional_calls(
    request: GenerationRequest, tools: Sequence[Tool], grammars: GrammarBuilder, start: AnswerStart
) -> OutputStructure:
    """Under `auto`, only a strict tool, `allowed_tools` or an answer's schema constrains calls."""
    set_current_field("tools")
    constraint = request.constraint
    has_schema = constraint is not None and constraint.kind is ConstraintKind.JSON_SCHEMA
    options = _call_options(tools, start, is_exclusive=has_schema)
    if constraint and not has_schema:
        if request.allowed_tools:
            reason = f"allowed_tools cannot be enforced with {constraint.field}; leave one out"
            raise RequestError(reason, param="tool_choice")
        return OutputStructure(_grammar(constraint, grammars, start), constraint.field, options)
    if constraint:
        set_current_field(constraint.field)
        finish = grammars.calls_or_json(constraint.value, constraint.field)
        set_current_field("tools")
    elif request.allowed_tools or any(tool.strict for tool in tools):
        finish = methodcaller("text_then_calls")
        if not request.allowed_tools:  # the others' arguments stay as free as with no grammar
            tools = [tool if tool.strict else Tool(tool.name, _ANY_OBJECT) for tool in tools]
    else:
        return OutputStructure(calls=options)
    parallel = request.parallel_tool_calls
    grammar = grammars.tool_calls(tools, start, parallel=parallel, finish=finish)
    return OutputStructure(grammar, constraint.field if constraint else "tools", options)


def _call_options(
    tools: Sequence[Tool], start: AnswerStart, *, is_exclusive: bool = False
) -> CallOptions:
    literal_types = {
        tool.name: {each.name: each.literal_types for each in parameters_of(tool_schema(tool))}
        for tool in tools
        if start.format.calls.has_tagged_arguments
    }
    names = frozenset(tool.name for tool in tools)
    return CallOptions(literal_types, names if is_exclusive else None)


def _grammar(constraint: Constraint, grammars: GrammarBuilder, start: AnswerStart | None) -> str:
    grammar = _text_grammar(constraint, grammars)
    return grammars.in_answer(grammar, start, constraint.field) if start else grammar


def _text_grammar(constraint: Constraint, grammars: GrammarBuilder) -> str:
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
        case ConstraintKind.STRUCTURAL_TAG:
            return grammars.structural_tag(value, field)
