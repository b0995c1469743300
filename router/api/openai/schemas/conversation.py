"""Messages and tools, and what a chat template is told of them."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from router.api.body import JsonObject, ObjectOrText, Schema, one_complaint
from router.inputs.media.links import MediaLink

MAX_MESSAGES = 10_000
MAX_PARTS = 1000  # of one message, and its calls likewise
MAX_TOOLS = 1024
_PLAIN_MESSAGES = 64  # some templates take quadratic time
_PLAIN_CHARACTERS = 64  # of a variable, which a template may write for each message


class TextPart(Schema):
    type: Literal["text"]
    text: str


class MediaUrl(Schema):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


def _as_object(url: Any) -> Any:
    return {"url": url} if isinstance(url, str) else url


class ImagePart(Schema):
    type: Literal["image_url"]
    image_url: Annotated[MediaUrl, BeforeValidator(_as_object)]


class VideoPart(Schema):
    type: Literal["video_url"]
    video_url: Annotated[MediaUrl, BeforeValidator(_as_object)]


_PART_KINDS: dict[str, type[Schema]] = {"image_url": ImagePart, "video_url": VideoPart}


def _by_type(part: Any) -> Schema:
    """A union's own errors would put its members' names into the path of the field at fault."""
    if isinstance(part, str):  # as vLLM allows
        return TextPart(type="text", text=part)
    kind = part.get("type") if isinstance(part, dict) else None
    return _PART_KINDS.get(str(kind), TextPart).model_validate(part)


ContentPart = Annotated[TextPart | ImagePart | VideoPart, BeforeValidator(_by_type)]
_Parts = Annotated[list[ContentPart], Field(max_length=MAX_PARTS, fail_fast=True)]


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class CalledFunction(Schema):
    name: str
    arguments: ObjectOrText = "{}"

    def for_template(self) -> JsonObject:
        """Templates expect an object. What a model left unfinished stays text."""
        arguments = self.arguments or {}
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                arguments = self.arguments
        return {"name": self.name, "arguments": arguments}


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_Parts, BeforeValidator(_as_parts, json_schema_input_type=str | _Parts)] = (
        Field([])
    )
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=MAX_PARTS, fail_fast=True)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    # No template is given these, so they are refused and not dropped.
    function_call: None = None
    refusal: Literal[""] = ""
    audio: None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    def _content_for_template(self, in_parts: bool, ending: str) -> object:
        """A vision model's template takes parts. It marks a video's place as an image's."""
        if not in_parts:
            return self.text + ending
        parts = [
            part.model_dump() if isinstance(part, TextPart) else {"type": "image"}
            for part in self.content
        ]
        return [*parts, {"type": "text", "text": ending}] if ending or not parts else parts

    def for_template(self, in_parts: bool, ending: str = "") -> JsonObject:
        """Templates ask whether a key is there, so those with nothing to say are left out."""
        reasoning = self.reasoning_content or self.reasoning
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": reasoning,
            "reasoning": reasoning,
            "tool_calls": [
                {"id": call.id, "type": call.type, "function": call.function.for_template()}
                for call in self.tool_calls
            ],
        }
        role = "system" if self.role == "developer" else self.role
        content = self._content_for_template(in_parts, ending)
        return {"role": role, "content": content} | {k: v for k, v in optional.items() if v}


class Function(Schema):
    name: str = Field(pattern=r"^[^\p{C}\p{Z}]+( [^\p{C}\p{Z}]+)*$", max_length=256)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


class _Name(Schema):
    name: str


class NamedTool(Schema):
    type: Literal["function"] = "function"
    function: _Name


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTool,
    one_complaint("give 'none', 'auto', 'required' or a function by name"),
]


class Conversation(Schema):
    """All that goes into a chat template."""

    messages: list[Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: JsonObject = Field({})
    reasoning_effort: str | None = Field(None, max_length=_PLAIN_CHARACTERS)

    @property
    def links(self) -> list[MediaLink]:
        """Its images and videos, in order."""
        links = []
        for number, message in enumerate(self.messages):
            for index, part in enumerate(message.content):
                if not isinstance(part, TextPart):
                    is_video = isinstance(part, VideoPart)
                    target = part.video_url if isinstance(part, VideoPart) else part.image_url
                    param = f"messages.{number}.content.{index}.{part.type}"
                    links.append(MediaLink(param, target.url, is_video, target.detail != "low"))
        return links

    @property
    def can_be_costly(self) -> bool:
        """False only for a few messages of text, with switches and words for the template."""
        is_plain = all(
            isinstance(value, bool) or (isinstance(value, str) and len(value) <= _PLAIN_CHARACTERS)
            for value in self.chat_template_kwargs.values()
        )
        if not is_plain or len(self.messages) > _PLAIN_MESSAGES or self.tools or self.own_template:
            return True
        return any(message.tool_calls for message in self.messages) or bool(self.links)

    @property
    def own_template(self) -> tuple[str, object] | None:
        """The field that holds the request's own template, and the template."""
        if self.chat_template:
            return "chat_template", self.chat_template
        if template := self.chat_template_kwargs.get("chat_template"):
            return "chat_template_kwargs.chat_template", template
        return None
