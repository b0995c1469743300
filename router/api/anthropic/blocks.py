"""The content blocks of a request, and the text and images that the model sees of each."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BeforeValidator, Field, model_validator

from router.api.anthropic.signatures import from_signature
from router.api.body import JsonObject, Schema
from router.api.limits import MAX_PARTS
from router.inputs.media.links import MediaLink

T = TypeVar("T")
Part = str | MediaLink


def by_type(*schemas: type[Schema]) -> BeforeValidator:
    """Validates an object by its `type`. A union's errors would put class names in the path."""
    by_name = {get_args(each.model_fields["type"].annotation)[0]: each for each in schemas}

    def validate(value: Any) -> Schema:
        name = value.get("type") if isinstance(value, dict) else None
        if not isinstance(name, str) or name not in by_name:
            raise ValueError(f"the type {name!r} is not supported here; give {', '.join(by_name)}")
        return by_name[name].model_validate(value)

    return BeforeValidator(validate)


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


# A list of blocks, or a string that stands for one text block.
Blocks = Annotated[
    list[T],
    Field(max_length=MAX_PARTS, fail_fast=True),
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[JsonObject]),
]


class InputBlock(Schema):
    """A block that becomes text and images in a message."""

    @abstractmethod
    def parts(self, field: str) -> Iterator[Part]:
        """`field` is where the body has this block, for errors."""


def parts_of(blocks: Sequence[InputBlock], field: str) -> list[Part]:
    return [part for index, block in enumerate(blocks) for part in block.parts(f"{field}.{index}")]


class TextBlock(InputBlock):
    """Text."""

    type: Literal["text"]
    text: str

    def parts(self, field: str) -> Iterator[Part]:
        yield self.text


class Base64Source(Schema):
    """An image in the body. Its format is read from its bytes, and not from `media_type`."""

    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Schema):
    """An image to download."""

    type: Literal["url"]
    url: str


class ImageBlock(InputBlock):
    """An image."""

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, by_type(Base64Source, UrlSource)]

    def parts(self, field: str) -> Iterator[Part]:
        yield MediaLink(f"{field}.source", self.source.url, is_video=False, high_detail=True)


class TextSource(Schema):
    """A document of plain text."""

    type: Literal["text"]
    data: str


class BlocksSource(Schema):
    """A document that is made of blocks."""

    type: Literal["content"]
    content: Blocks[Annotated[TextBlock | ImageBlock, by_type(TextBlock, ImageBlock)]]


class CitationsConfig(Schema):
    """Asks for citations of a block, which Baton cannot give."""

    enabled: Literal[False] = False


class DocumentBlock(InputBlock):
    """A document, which the model sees after its title and context."""

    type: Literal["document"]
    source: Annotated[TextSource | BlocksSource, by_type(TextSource, BlocksSource)]
    title: str = ""
    context: str = ""
    citations: CitationsConfig | None = None

    def parts(self, field: str) -> Iterator[Part]:
        yield from filter(None, (self.title, self.context))
        if isinstance(self.source, TextSource):
            yield self.source.data
        else:
            yield from parts_of(self.source.content, f"{field}.source.content")


class SearchResultBlock(InputBlock):
    """A result of the client's own search."""

    type: Literal["search_result"]
    title: str
    source: str
    content: Blocks[TextBlock]
    citations: CitationsConfig | None = None

    def parts(self, field: str) -> Iterator[Part]:
        yield from (self.title, self.source, *parts_of(self.content, f"{field}.content"))


class ToolReferenceBlock(InputBlock):
    """A tool that the client's tool search found. Its definition is already in the prompt."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self, field: str) -> Iterator[Part]:
        yield self.tool_name


_Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock
_InResult = _Shown | ToolReferenceBlock


class ToolResultBlock(Schema):
    """What a call returned."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Blocks[Annotated[_InResult, by_type(*get_args(_InResult))]] = Field(
        default_factory=list
    )
    is_error: bool = False


class ToolUseBlock(Schema):
    """A call that the assistant made earlier."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject = Field(default_factory=dict)


class ThinkingBlock(Schema):
    """The assistant's earlier thinking."""

    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    @model_validator(mode="after")
    def _restore_omitted_thinking(self) -> Self:
        self.thinking = self.thinking or from_signature(self.signature)
        return self


class RedactedThinkingBlock(Schema):
    """Thinking that another server encrypted, and that only that server can read."""

    type: Literal["redacted_thinking"]


_Any = _Shown | ToolResultBlock | ToolUseBlock | ThinkingBlock | RedactedThinkingBlock
ContentBlock = Annotated[_Any, by_type(*get_args(_Any))]
