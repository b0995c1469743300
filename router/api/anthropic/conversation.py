"""Anthropic's system prompt, messages and tools, and their conversion to a `Conversation`."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from baton.core.errors import RequestError
from router.api.anthropic.blocks import (
    Blocks,
    ContentBlock,
    InputBlock,
    Part,
    RedactedThinkingBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    parts_of,
)
from router.api.body import JsonObject, Schema
from router.api.fields import ToolName
from router.inputs.conversation import Message, Tool, ToolCall

# Claude Code starts its system prompt with this line. It differs between requests, so with it no
# prompt would share its first block with an earlier one.
BILLING_PREFIX = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(rf"\A{BILLING_PREFIX}.*\n*")

_Role = Literal["user", "assistant", "system"]
_PlacedBlock = tuple[str, ContentBlock]  # with the field that holds it


class MessageParam(Schema):
    """An entry of `messages`."""

    role: _Role
    content: Blocks[ContentBlock]


def _check_tool_type(name: str) -> str:
    if name != "custom":
        raise ValueError(
            f"{name!r} is one of Anthropic's own tools, which Baton lacks; leave it out, or give a "
            "tool with an input_schema"
        )
    return name


class ToolParam(Schema):
    """An entry of `tools`."""

    type: Annotated[str, AfterValidator(_check_tool_type)] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    input_examples: list[JsonObject] = Field(default_factory=list, fail_fast=True)
    strict: bool | None = None

    def to_tool(self) -> Tool:
        """Templates have no place for examples, so they follow the description."""
        examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples)
        lines = [self.description, *(f"Example input: {each}" for each in examples)]
        description = "\n".join(filter(None, lines)) or self.description
        return Tool(self.name, self.input_schema, self.strict, description)


def to_messages(system: Sequence[TextBlock], messages: Sequence[MessageParam]) -> list[Message]:
    """Converts the chat. Adjacent messages of one role are one turn, as at Anthropic."""
    texts = [text for block in system if (text := _BILLING_LINE.sub("", block.text))]
    converted = [Message("system", texts)] if texts else []
    for role, turn in groupby(enumerate(messages), lambda item: item[1].role):
        blocks = [
            (f"messages.{index}.content.{number}", block)
            for index, message in turn
            for number, block in enumerate(message.content)
        ]
        if role == "assistant":
            converted.append(_assistant_message(blocks))
        else:
            converted += _input_messages(role, blocks)
    return converted


def _assistant_message(blocks: Sequence[_PlacedBlock]) -> Message:
    texts, thoughts, calls = list[str](), list[str](), list[ToolCall]()
    for field, block in blocks:
        match block:
            case TextBlock():
                texts.append(block.text)
            case ThinkingBlock():
                thoughts.append(block.thinking)
            case ToolUseBlock():
                calls.append(ToolCall(block.id, block.name, block.input))
            case RedactedThinkingBlock():
                pass
            case _:
                raise _misplaced(field, block, "assistant")
    reasoning = "\n".join(filter(None, thoughts)) or None
    return Message("assistant", texts, tool_calls=calls, reasoning=reasoning)


def _input_messages(role: _Role, blocks: Sequence[_PlacedBlock]) -> Iterator[Message]:
    """Yields a message for each result, and then one with the rest of the turn.

    The results go first, because templates want them right after the calls.
    """
    parts: list[Part] = []
    for field, block in blocks:
        if isinstance(block, ToolResultBlock) and role == "user":
            result = parts_of(block.content, f"{field}.content")
            flag = ["Error:"] if block.is_error else []  # templates have no such field
            yield Message("tool", [*flag, *result], tool_call_id=block.tool_use_id)
        elif isinstance(block, InputBlock):
            parts += block.parts(field)
        else:
            raise _misplaced(field, block, role)
    if parts or not blocks:
        yield Message(role, parts)


def _misplaced(field: str, block: ContentBlock, role: _Role) -> RequestError:
    reason = f"{field}: a message with the role {role!r} cannot have a {block.type} block"
    return RequestError(reason, param=field)
