"""OpenAI's messages and tools, and their conversion to a neutral `Conversation`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from baton.core.errors import RequestError
from router.api.body import JsonObject, Schema, single_error
from router.api.fields import ToolName
from router.api.limits import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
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

MAX_DOCUMENTS = 1024


class TextPart(Schema):
    """Text in a message's content."""

    type: Literal["text", "input_text", "output_text"]
    text: str


class RefusalPart(Schema):
    """The words with which the assistant declined. The model is shown them as its text."""

    type: Literal["refusal"]
    refusal: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Texts = Annotated[list[TextPart], Field(max_length=MAX_PARTS, fail_fast=True)]


class ThinkingPart(Schema):
    """The assistant's reasoning: a string as in Anthropic's API, or text parts as in Mistral's.

    A redacted part has none that this model could read.
    """

    type: Literal["thinking", "redacted_thinking"]
    thinking: Annotated[_Texts, BeforeValidator(_as_parts, json_schema_input_type=str | _Texts)] = (
        Field(default_factory=list)
    )


class MediaUrl(Schema):
    """Where an image or a video is, and in how much detail the model should see it."""

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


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


_PART_TYPES: dict[str, type[Schema]] = {
    "image_url": ImagePart,
    "video_url": VideoPart,
    "refusal": RefusalPart,
    "thinking": ThinkingPart,
    "redacted_thinking": ThinkingPart,
}


def _by_type(part: Any) -> Schema:
    """Validates a part by its `type`. A union's errors would put class names in a field's path."""
    if isinstance(part, str):  # as vLLM allows
        return TextPart(type="text", text=part)
    name = part.get("type") if isinstance(part, dict) else None
    return _PART_TYPES.get(str(name), TextPart).model_validate(part)


_ShownPart = TextPart | RefusalPart | ImagePart | VideoPart
ContentPart = Annotated[_ShownPart | ThinkingPart, BeforeValidator(_by_type)]
_Parts = Annotated[list[ContentPart], Field(max_length=MAX_PARTS, fail_fast=True)]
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

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: _Content = Field(default_factory=list)
    name: str | None = None
    tool_calls: list[ChatToolCall] = Field(
        default_factory=list, max_length=MAX_PARTS, fail_fast=True
    )
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    function_call: CalledFunction | None = None  # the older form of one tool call
    refusal: str = ""
    audio: None = None  # no template is given it, so it is refused and not silently dropped

    @model_validator(mode="after")
    def _only_the_assistant_thinks(self) -> Self:
        if self.role != "assistant" and any(isinstance(p, ThinkingPart) for p in self.content):
            raise ValueError(f"a thinking part needs the role 'assistant', not {self.role!r}")
        return self

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    def to_message(self, index: int) -> Message:
        """Converts the message at this index of `messages`."""
        parts, thoughts = list[str | MediaLink](), list[str]()
        for number, part in enumerate(self.content):
            if isinstance(part, ThinkingPart):
                thoughts += (each.text for each in part.thinking)
            else:
                parts.append(_to_part(part, index, number))
        if self.refusal and self.refusal not in parts:
            parts = [*filter(None, parts), self.refusal]
        calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        # In the older form, a call and its result have no id, and are paired by their name.
        if called := self.function_call:
            calls.append(ToolCall(f"call_{called.name}", called.name, called.arguments))
        if self.role == "function":
            return Message("tool", parts, self.name, tool_call_id=f"call_{self.name}")
        return Message(
            "system" if self.role == "developer" else self.role,
            parts,
            self.name,
            calls,
            self.tool_call_id,
            self.reasoning_content or self.reasoning or "\n".join(thoughts) or None,
        )


def _to_part(part: _ShownPart, message_index: int, index: int) -> str | MediaLink:
    if isinstance(part, RefusalPart):
        return part.refusal
    if isinstance(part, TextPart):
        return part.text
    source = part.video_url if isinstance(part, VideoPart) else part.image_url
    field = f"messages.{message_index}.content.{index}.{part.type}"
    return MediaLink(field, source.url, isinstance(part, VideoPart), source.detail != "low")


class Function(Schema):
    """A function that the model may call."""

    name: ToolName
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


class ToolSubset(Schema):
    """The tools that the model may call, and whether it has to call one."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedToolChoice(Schema):
    """A `tool_choice` that limits calls to some of the tools, and leaves the prompt as it is."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


ChatToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTool | AllowedToolChoice,
    single_error("give 'none', 'auto', 'required', a function by name, or allowed_tools"),
]
FunctionChoice = Annotated[
    Literal["none", "auto"] | FunctionName,
    single_error("give 'none', 'auto' or a function by name"),
]


class ChatFields(Schema):
    """The fields of a body that go into the chat template."""

    messages: list[ChatMessage] = Field(
        default_factory=list, max_length=MAX_MESSAGES, fail_fast=True
    )
    tools: list[ChatTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    # The older form of `tools`.
    functions: list[Function] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    documents: list[dict[str, str]] = Field(
        default_factory=list, max_length=MAX_DOCUMENTS, fail_fast=True
    )
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    reasoning_effort: str | None = Field(None, max_length=MAX_CHEAP_CHARACTERS)

    def to_conversation(self) -> Conversation:
        if self.tools and self.functions:
            raise RequestError("give only one of tools and functions", param="functions")
        functions = self.functions or [tool.function for tool in self.tools]
        return Conversation(
            [message.to_message(index) for index, message in enumerate(self.messages)],
            [Tool(f.name, f.parameters, f.strict, f.description) for f in functions],
            self.add_generation_prompt,
            self.continue_final_message,
            self.reasoning_effort,
            self._client_template(),
            self.chat_template_kwargs,
            documents=self.documents,
        )

    def _client_template(self) -> ClientTemplate | None:
        if self.chat_template:
            return ClientTemplate("chat_template", self.chat_template)
        if source := self.chat_template_kwargs.get("chat_template"):
            return ClientTemplate("chat_template_kwargs.chat_template", source)
        return None
