"""The bodies of the routes that only read text: embeddings and the tokenizer's."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from router.api.body import Body, JsonObject, Prompts, QueuedBody, TokenIds
from router.api.openai.schemas.conversation import Conversation


class EmbeddingBody(QueuedBody):
    unsupported: ClassVar[Mapping[str, object]] = {**QueuedBody.unsupported, "dimensions": None}

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: bool = True
    normalize: bool = True

    def for_reply(self) -> JsonObject:
        return super().for_reply() | {"input": "", "encoding_format": self.encoding_format}


class TokenizeBody(Body, Conversation):
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default as the route that takes such a prompt
    return_token_strs: bool = False

    @property
    def is_slow(self) -> bool:
        return self.can_be_costly


class DetokenizeBody(Body):
    tokens: TokenIds
    skip_special_tokens: bool = False
