"""The protocol's tools, and their conversion to the neutral functions that a model can call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from baton.core.errors import RequestError
from router.api.body import JsonObject, Schema, single_error
from router.api.fields import ToolName
from router.api.limits import MAX_TOOLS
from router.api.responses.lark_regex import lark_to_regex
from router.inputs.conversation import Tool

CUSTOM_ARGUMENT = "input"  # the model sees a custom tool as a function of this one string


class FunctionTool(Schema):
    """A function that takes JSON arguments."""

    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def to_tool(self, name: str, field: str) -> Tool:
        return Tool(name, self.parameters, self.strict, self.description)


class CustomFormat(Schema):
    """What a custom tool's input must look like."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Schema):
    """A tool that takes one text."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None

    def to_tool(self, name: str, field: str) -> Tool:
        text: JsonObject = {"type": "string", "description": "The tool's whole input, as text."}
        if self.format and self.format.type == "grammar":
            text["pattern"] = f"^(?:{_pattern(self.format, f'{field}.format')})$"
            if self.format.syntax == "lark":
                text["description"] = f"Text in this Lark grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: text},
            "required": [CUSTOM_ARGUMENT],
            "additionalProperties": False,
        }
        return Tool(name, parameters, "pattern" in text or None, self.description)


def _pattern(grammar: CustomFormat, field: str) -> str:
    if grammar.syntax is None or grammar.definition is None:
        raise RequestError(f"{field}: a grammar needs syntax and definition", param=field)
    if grammar.syntax == "regex":
        return grammar.definition
    try:
        return lark_to_regex(grammar.definition)
    except ValueError as error:
        raise RequestError(f"{field} cannot be enforced: {error}", param=field) from error


def _member_by_type(tool: Any) -> Schema:
    is_custom = isinstance(tool, dict) and tool.get("type") == "custom"
    return (CustomTool if is_custom else FunctionTool).model_validate(tool)


class NamespaceTool(Schema):
    """A named group of tools, such as those of one MCP server."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, BeforeValidator(_member_by_type)]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


class HostedTool(Schema):
    """A tool that OpenAI defines or runs, such as `web_search`. Baton has none of them."""

    type: ToolName


_TOOL_TYPES: dict[str, type[Schema]] = {
    "function": FunctionTool,
    "custom": CustomTool,
    "namespace": NamespaceTool,
}


def _by_type(tool: Any) -> Schema:
    name = tool.get("type") if isinstance(tool, dict) else None
    return _TOOL_TYPES.get(str(name), HostedTool).model_validate(tool)


AnyTool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | HostedTool, BeforeValidator(_by_type)
]


Tools = Annotated[list[AnyTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class ToolReference(Schema):
    """Names one of the request's tools."""

    type: ToolName
    name: ToolName | None = None
    namespace: ToolName | None = None


class AllowedTools(Schema):
    """A `tool_choice` that limits the model to some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolReference] = Field(max_length=MAX_TOOLS, fail_fast=True)


ResponsesToolChoice = Annotated[
    Literal["none", "auto", "required"] | AllowedTools | ToolReference,
    Field(union_mode="left_to_right"),
    single_error("give 'none', 'auto', 'required', a tool by type and name, or allowed_tools"),
]


class ClientTool(NamedTuple):
    """A tool that the client runs, with its namespace and its place in the body."""

    definition: FunctionTool | CustomTool
    namespace: str | None
    field: str
    introduction: str = ""  # the namespace's description, which only its first tool carries

    def to_tool(self, name: str) -> Tool:
        tool = self.definition.to_tool(name, self.field)
        if not self.introduction:
            return tool
        lines = f"Namespace {self.namespace}: {self.introduction}", tool.description
        return replace(tool, description="\n".join(filter(None, lines)))


def name_for_model(name: str, namespace: str | None) -> str:
    """Returns the one name that a chat template has room for."""
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


def client_tools(lists: Mapping[str, Sequence[AnyTool]]) -> dict[str, ClientTool]:
    """Returns the tools that the model can call, by the name that it sees.

    `lists` are keyed by their fields. A tool replaces one of its name in an earlier list.
    """
    by_name: dict[str, ClientTool] = {}
    for field, tools in lists.items():
        own_names = set[str]()
        for tool in _flattened(tools, field):
            name = name_for_model(tool.definition.name, tool.namespace)
            if name in own_names:
                reason = f"{tool.field}: another tool is named {name!r}"
                raise RequestError(reason, param=tool.field)
            own_names.add(name)
            by_name[name] = tool
            if len(by_name) > MAX_TOOLS:
                raise RequestError(f"{field}: the limit is {MAX_TOOLS:,} in all", param=field)
    return by_name


def _flattened(tools: Sequence[AnyTool], field: str) -> Iterator[ClientTool]:
    for index, tool in enumerate(tools):
        if isinstance(tool, NamespaceTool):
            for number, member in enumerate(tool.tools):
                introduction = "" if number else tool.description
                yield ClientTool(member, tool.name, f"{field}.{index}.tools.{number}", introduction)
        elif not isinstance(tool, HostedTool):
            yield ClientTool(tool, None, f"{field}.{index}")
