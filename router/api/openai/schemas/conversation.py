"""OpenAI's messages and tools, and their conversion to a neutral `Conversation`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from router.api.body import JsonObject, Schema, single_error
from router.api.openai.schemas.common import ObjectOrText
from router.inputs.conversation import (
    MAX_CHEAP_CHARACTERS,
    ClientTemplate,
    Conversation,
    Message,
    Tool,
    ToolCall,
)
from router.inputs.media.links import MediaLink

MAX_MESSAGES = 10_000
MAX_PARTS = 1000  # in one message; also the limit on its tool calls
MAX_TOOLS = 1024


class TextPart(Schema):
    """Text in a message's content."""

    type: Literal["text"]
    text: str


class MediaUrl(Schema):
    """Where an image or a video is, and in how much detail the model should see it."""

    url: str
    detail: Literal["auto", "low", "high"] = "auto"


def _as_object(url: Any) -> Any:
    return {"url": url} if isinstance(url, str) else url


class ImagePart(Schema):
    """An image in a message's content."""

    type: Literal["image_url"]
    image_url: Annotated[MediaUrl, BeforeValidator(_as_object)]


class VideoPart(Schema):
    """A video in a message's content."""

    type: Literal["video_url"]
    video_url: Annotated[MediaUrl, BeforeValidator(_as_object)]


_PART_TYPES: dict[str, type[Schema]] = {"image_url": ImagePart, "video_url": VideoPart}


def _by_type(part: Any) -> Schema:
    """Validates a part by its `type`. A union's errors would put class names in a field's path."""
    if isinstance(part, str):  # as vLLM allows
        return TextPart(type="text", text=part)
    name = part.get("type") if isinstance(part, dict) else None
    return _PART_TYPES.get(str(name), TextPart).model_validate(part)


ContentPart = Annotated[TextPart | ImagePart | VideoPart, BeforeValidator(_by_type)]
_Parts = Annotated[list[ContentPart], Field(max_length=MAX_PARTS, fail_fast=True)]


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Content = Annotated[_Parts, BeforeValidator(_as_parts, json_schema_input_type=str | _Parts)]


class CalledFunction(Schema):
    """The name and arguments of an earlier tool call."""

    name: str
    arguments: ObjectOrText = "{}"


class ChatToolCall(Schema):
    """A tool call in an earlier assistant message."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Schema):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content = Field(default_factory=list)
    name: str | None = None
    tool_calls: list[ChatToolCall] = Field(
        default_factory=list, max_length=MAX_PARTS, fail_fast=True
    )
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    # No template is given these, so they are refused and not silently dropped.
    function_call: None = None
    refusal: Literal[""] = ""
    audio: None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    def to_message(self, index: int) -> Message:
        """Converts the message at this index of `messages`."""
        return Message(
            "system" if self.role == "developer" else self.role,
            [_to_part(part, index, number) for number, part in enumerate(self.content)],
            self.name,
            [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            self.tool_call_id,
            self.reasoning_content or self.reasoning,
        )


def _to_part(part: ContentPart, message_index: int, index: int) -> str | MediaLink:
    if isinstance(part, TextPart):
        return part.text
    source = part.video_url if isinstance(part, VideoPart) else part.image_url
    field = f"messages.{message_index}.content.{index}.{part.type}"
    return MediaLink(field, source.url, isinstance(part, VideoPart), source.detail != "low")


class Function(Schema):
    """A function that the model may call."""

    name: str = Field(pattern=r"^[^\p{C}\p{Z}]+( [^\p{C}\p{Z}]+)*$", max_length=256)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class ChatTool(Schema):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Schema):
    """Names one of the request's functions."""

    name: str


class NamedTool(Schema):
    """A `tool_choice` that forces a call of one function."""

    type: Literal["function"] = "function"
    function: FunctionName


ChatToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTool,
    single_error("give 'none', 'auto', 'required' or a function by name"),
]


class ChatFields(Schema):
    """The fields of a body that go into the chat template."""

    messages: list[ChatMessage] = Field(
        default_factory=list, max_length=MAX_MESSAGES, fail_fast=True
    )
    tools: list[ChatTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    reasoning_effort: str | None = Field(None, max_length=MAX_CHEAP_CHARACTERS)

    def to_conversation(self) -> Conversation:
        functions = [tool.function for tool in self.tools]
        return Conversation(
            [message.to_message(index) for index, message in enumerate(self.messages)],
            [Tool(f.name, f.parameters, f.strict, f.description) for f in functions],
            self.add_generation_prompt,
            self.continue_final_message,
            self.reasoning_effort,
            self._client_template(),
            self.chat_template_kwargs,
        )

    def _client_template(self) -> ClientTemplate | None:
        if self.chat_template:
            return ClientTemplate("chat_template", self.chat_template)
        if source := self.chat_template_kwargs.get("chat_template"):
            return ClientTemplate("chat_template_kwargs.chat_template", source)
        return None
