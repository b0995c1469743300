"""A chat's messages and tools in a protocol-neutral form, and how a chat template sees them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from router.inputs.media.links import MediaLink

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates use all three
MAX_CHEAP_CHARACTERS = 64  # in a template variable, which a template may write for each message
_MAX_CHEAP_MESSAGES = 64  # some templates take quadratic time


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: Mapping[str, object] | None = None  # a JSON schema
    strict: bool | None = None
    description: str | None = None

    def for_template(self) -> dict[str, Any]:
        fields = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
            "strict": self.strict,
        }
        function = {name: value for name, value in fields.items() if value is not None}
        return {"type": "function", "function": function}


class ParsedArguments(dict[str, object]):
    """A call's arguments, with the JSON that they were read from for templates that take text."""

    source_json: str


class ToolCall(NamedTuple):
    """A call that the assistant made earlier in the conversation."""

    id: str
    name: str
    arguments: Mapping[str, object] | str  # an object, or one as JSON text

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self._parsed_arguments()}
        return {"id": self.id, "type": "function", "function": function}

    def _parsed_arguments(self) -> object:
        """Most templates expect an object. Any other JSON stays text, as invalid JSON does."""
        if not (self.arguments and isinstance(self.arguments, str)):
            return self.arguments or {}
        try:
            value = json.loads(self.arguments)
        except (ValueError, RecursionError):
            return self.arguments
        if not isinstance(value, dict):
            return {} if value is None else value if isinstance(value, str) else self.arguments
        parsed = ParsedArguments(value)
        parsed.source_json = self.arguments
        return parsed


class Message(NamedTuple):
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: Sequence[str | MediaLink]
    name: str | None = None  # of the speaker
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # of the call whose result this is
    reasoning: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    def for_template(self, as_parts: bool, suffix: str = "") -> dict[str, Any]:
        """Templates test whether a key is present, so empty fields are left out."""
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            **dict.fromkeys(REASONING_KEYS, self.reasoning),
        }
        content = self._parts_for_template(suffix) if as_parts else self.text + suffix
        present = {name: value for name, value in optional.items() if value}
        return {"role": self.role, "content": content} | present

    def _parts_for_template(self, suffix: str) -> list[dict[str, str]]:
        """A vision model's template takes parts. Some treat any part beside calls as text."""
        if self.tool_calls and not (suffix or any(self.parts)):
            return []
        parts = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "video" if part.is_video else "image"}
            for part in self.parts
        ]
        return [*parts, {"type": "text", "text": suffix}] if suffix or not parts else parts


class ClientTemplate(NamedTuple):
    """A chat template that came with the request."""

    field: str  # that holds it, for errors
    source: object  # not yet checked to be a string


@dataclass
class Conversation:
    """Everything that goes into a chat template."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    add_generation_prompt: bool | None = None  # None is true, unless the last message is continued
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    template: ClientTemplate | None = None
    template_kwargs: Mapping[str, object] = field(default_factory=dict)
    messages_field: str = "messages"  # the protocol's name for the messages, for errors
    documents: Sequence[Mapping[str, str]] = ()  # for the model to answer from

    @property
    def media_links(self) -> list[MediaLink]:
        """The images and videos, in order."""
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, MediaLink)]

    @property
    def is_costly(self) -> bool:
        """False only for a few messages of text, with flags and short words for the template."""
        if self.tools or self.documents or self.template:
            return True
        if len(self.messages) > _MAX_CHEAP_MESSAGES:
            return True
        if not all(map(_is_cheap_variable, self.template_kwargs.values())):
            return True
        return any(message.tool_calls for message in self.messages) or bool(self.media_links)


def _is_cheap_variable(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= MAX_CHEAP_CHARACTERS
    return isinstance(value, bool)
