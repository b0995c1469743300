"""The field types and the base class that several of OpenAI's bodies share."""

import uuid
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from baton.core.errors import RequestError
from router.api.body import JsonObject, QueuedBody, single_error
from router.api.fields import Priority
from router.api.limits import MAX_ID_CHARACTERS
from router.inputs.request import MAX_REQUEST_CHOICES, Truncation

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
ObjectOrText = Annotated[JsonObject | str, single_error("give an object, or one as JSON text")]
_Batch = Annotated[list[str | TokenIds], Field(min_length=1, fail_fast=True)]


def _as_batch(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    if is_batch and len(value) > MAX_REQUEST_CHOICES:
        raise ValueError(f"it has {len(value):,} prompts; the limit is {MAX_REQUEST_CHOICES:,}")
    try:
        return validate(value if is_batch else [value])
    except ValidationError:
        raise ValueError("give a text, a list of token ids, or a list of either") from None


# One prompt or a list of them. After validation it is always a list.
Prompts = Annotated[
    _Batch, WrapValidator(_as_batch, json_schema_input_type=str | TokenIds | _Batch)
]


class OpenAIBody(QueuedBody):
    """The fields of every OpenAI body that runs on nodes."""

    id_prefix: ClassVar[str]

    request_id: str | None = Field(None, max_length=MAX_ID_CHARACTERS)
    user: str | None = Field(None, max_length=MAX_ID_CHARACTERS)
    priority: Priority = 0
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None

    def _truncation(self, default_side: Literal["left", "right"]) -> Truncation | None:
        if (tokens := self.truncate_prompt_tokens) is None:
            return None
        if not tokens:
            field = "truncate_prompt_tokens"
            raise RequestError(f"{field} must be -1 or at least 1, not 0", param=field)
        return Truncation(None if tokens < 0 else tokens, self.truncation_side or default_side)

    def response_fields(self) -> JsonObject:
        return super().response_fields() | {"request_id": self.request_id, "user": self.user}

    def id_from_header(self, header: str) -> str:
        return self._id(header.removeprefix(f"{self.id_prefix}-"))

    def _id(self, unique: str | None = None) -> str:
        """Returns `request_id` with the route's prefix, or else a new id that names the user."""
        prefix = self.id_prefix
        if self.request_id:
            return f"{prefix}-{self.request_id.removeprefix(f'{prefix}-')}"
        user = f"{self.user}-" if self.user else ""
        return f"{prefix}-{user}{unique or uuid.uuid4()}"
