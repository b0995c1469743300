"""The items of a request's `input`, and their conversion to neutral messages."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from router.api.body import JsonObject, Schema
from router.api.limits import MAX_ID_CHARACTERS, MAX_MESSAGES, MAX_PARTS
from router.api.responses.ids import new_item_id
from router.api.responses.tools import CUSTOM_ARGUMENT, Tools, name_for_model
from router.inputs.conversation import Message, ToolCall
from router.inputs.media.links import MediaLink


def _implied_type(value: JsonObject) -> str | None:
    """A message and a reference may leave out their `type`."""
    if "role" in value or "content" in value:
        return "message"
    return "item_reference" if "id" in value else None


def _by_type(kinds: dict[str, type[Schema]]) -> BeforeValidator:
    """Validates an object by its `type`. A union's errors would put class names in its path."""

    def validate(value: Any) -> Schema:
        if not isinstance(value, dict):
            raise ValueError("give an object")
        name = str(value.get("type") or _implied_type(value))
        if name not in kinds:
            raise ValueError(f"the type {name[:100]!r} is not supported; give {', '.join(kinds)}")
        return kinds[name].model_validate(value)

    return BeforeValidator(validate)


class InputText(Schema):
    """Text in a message, in a tool's output or in reasoning."""

    type: str
    text: str


class Refusal(Schema):
    """An assistant's refusal, which the model sees as text."""

    type: Literal["refusal"]
    refusal: str


class InputImage(Schema):
    """An image. Baton stores no files, so it needs a URL and not a `file_id`."""

    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


_PART_TYPES: dict[str, type[Schema]] = {
    **dict.fromkeys(("input_text", "output_text", "text"), InputText),
    "refusal": Refusal,
    "input_image": InputImage,
}
_Part = Annotated[InputText | Refusal | InputImage, _by_type(_PART_TYPES)]
_Parts = Annotated[list[_Part], Field(max_length=MAX_PARTS, fail_fast=True)]
_Texts = Annotated[list[InputText], Field(max_length=MAX_PARTS, fail_fast=True)]


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


_Content = Annotated[_Parts, BeforeValidator(_as_parts, json_schema_input_type=str | _Parts)]


def _neutral_parts(parts: Iterable[_Part], field: str) -> list[str | MediaLink]:
    return [
        MediaLink(f"{field}.{index}.image_url", part.image_url, False, part.detail != "low")
        if isinstance(part, InputImage)
        else (part.text if isinstance(part, InputText) else part.refusal)
        for index, part in enumerate(parts)
    ]


class Item(Schema):
    """One item of a conversation."""

    id_prefix: ClassVar[str]

    id: str = Field("", max_length=MAX_ID_CHARACTERS)

    @abstractmethod
    def to_messages(self, field: str) -> list[Message]:
        """Converts the item that the body has at `field`."""

    def listed(self, response_id: str) -> JsonObject:
        """Returns the item as it is stored and listed. Its id comes first."""
        fields = self.model_dump(exclude_none=True)
        item_id = self.id or new_item_id(self.id_prefix, response_id)
        return fields | {"id": item_id, "status": "completed"}


class MessageItem(Item):
    """A message from the system, the user or the assistant."""

    id_prefix = "msg"

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def to_messages(self, field: str) -> list[Message]:
        parts = _neutral_parts(self.content, f"{field}.content")
        return [Message("system" if self.role == "developer" else self.role, parts)]

    def listed(self, response_id: str) -> JsonObject:
        text: JsonObject = {"type": "input_text"}
        if self.role == "assistant":
            text = {"type": "output_text", "annotations": []}
        content = [
            part.model_dump() | (text if isinstance(part, InputText) else {})
            for part in self.content
        ]
        return super().listed(response_id) | {"content": content}


class ReasoningItem(Item):
    """The assistant's earlier reasoning. Only OpenAI can read an `encrypted_content`."""

    id_prefix = "rs"

    type: Literal["reasoning"]
    summary: _Texts = Field(default_factory=list)
    content: _Texts = Field(default_factory=list)

    def to_messages(self, field: str) -> list[Message]:
        text = "\n".join(part.text for part in self.content or self.summary)
        return [Message("assistant", [], reasoning=text)] if text else []


class FunctionCallItem(Item):
    """An earlier call of a function."""

    id_prefix = "fc"

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"

    def to_messages(self, field: str) -> list[Message]:
        call = ToolCall(self.call_id, name_for_model(self.name, self.namespace), self.arguments)
        return [Message("assistant", [], tool_calls=[call])]


class CustomCallItem(Item):
    """An earlier call of a custom tool."""

    id_prefix = "ctc"

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str = ""

    def to_messages(self, field: str) -> list[Message]:
        name = name_for_model(self.name, self.namespace)
        call = ToolCall(self.call_id, name, {CUSTOM_ARGUMENT: self.input})
        return [Message("assistant", [], tool_calls=[call])]


class HostedCallItem(Item):
    """A call of a hosted tool, in a conversation that began on another server."""

    id_prefix = "hc"

    type: Literal["local_shell_call", "web_search_call"]
    call_id: str | None = None
    action: JsonObject = Field(default_factory=dict)

    def to_messages(self, field: str) -> list[Message]:
        """A search has no item for its output, and a template needs a result for each call."""
        call = ToolCall(self.call_id or self.id or field, self.type[: -len("_call")], self.action)
        messages = [Message("assistant", [], tool_calls=[call])]
        if self.type == "web_search_call":
            messages.append(Message("tool", ["completed"], tool_call_id=call.id))
        return messages


class CallOutputItem(Item):
    """The result of a call."""

    id_prefix = "out"

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content

    def to_messages(self, field: str) -> list[Message]:
        parts = _neutral_parts(self.output, f"{field}.output")
        return [Message("tool", parts, tool_call_id=self.call_id)]

    def listed(self, response_id: str) -> JsonObject:
        match self.output:
            case [InputText(text=text)]:
                return super().listed(response_id) | {"output": text}
        return super().listed(response_id)


class ShellOutputItem(Item):
    """The result of a `local_shell_call`. Some clients name the call in `id`."""

    id_prefix = "out"

    type: Literal["local_shell_call_output"]
    call_id: str | None = None
    output: str

    def to_messages(self, field: str) -> list[Message]:
        return [Message("tool", [self.output], tool_call_id=self.call_id or self.id)]


class ToolsItem(Item):
    """More tools. A chat template has one place for tools, so these join the request's."""

    id_prefix = "at"

    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: Tools

    def to_messages(self, field: str) -> list[Message]:
        return []


class ItemReference(Schema):
    """Stands for an item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str = Field(max_length=MAX_ID_CHARACTERS)


_ITEM_TYPES: dict[str, type[Schema]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "custom_tool_call": CustomCallItem,
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), CallOutputItem),
    **dict.fromkeys(("local_shell_call", "web_search_call"), HostedCallItem),
    "local_shell_call_output": ShellOutputItem,
    "additional_tools": ToolsItem,
}
_AnyItem = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | HostedCallItem
    | CallOutputItem
    | ShellOutputItem
    | ToolsItem
)
AnyItem = Annotated[_AnyItem, _by_type(_ITEM_TYPES)]
_GivenItem = Annotated[
    _AnyItem | ItemReference, _by_type(_ITEM_TYPES | {"item_reference": ItemReference})
]
_Items = Annotated[list[_GivenItem], Field(max_length=MAX_MESSAGES, fail_fast=True)]


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Input = Annotated[_Items, BeforeValidator(_as_items, json_schema_input_type=str | _Items)]


def join_turns(messages: Iterable[Message]) -> Iterator[Message]:
    """Joins the reasoning, text and calls of one turn, which are items of their own.

    It also joins adjacent system messages, since many templates take only one.
    """
    for role, group in groupby(messages, lambda message: message.role):
        if role in ("system", "assistant"):
            yield _joined(list(group))
        else:
            yield from group


def _joined(run: Sequence[Message]) -> Message:
    return Message(
        run[0].role,
        [part for message in run for part in message.parts if part],
        tool_calls=[call for message in run for call in message.tool_calls],
        reasoning="\n".join(message.reasoning for message in run if message.reasoning) or None,
    )
