"""The body of /v1/embeddings."""

from typing import ClassVar, Literal

from pydantic import PositiveInt

from router.api.body import JsonObject
from router.api.openai.schemas.common import OpenAIBody, Prompts
from router.inputs.request import EmbeddingRequest


class EmbeddingBody(OpenAIBody):
    """A request for the embedding of each input."""

    id_prefix: ClassVar[str] = "embd"

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    add_special_tokens: bool = True
    normalize: bool = True

    def to_request(self) -> EmbeddingRequest:
        return EmbeddingRequest(
            id=self._id(),
            model=self.model,
            prompts=self.input,
            prompts_field="input",
            add_special_tokens=self.add_special_tokens,
            cache_salt=self.cache_salt,
            priority=self.priority,
            truncation=self._truncation("right"),
        )

    def response_fields(self) -> JsonObject:
        return super().response_fields() | {"input": "", "encoding_format": self.encoding_format}
