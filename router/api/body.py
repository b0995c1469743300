"""What all bodies share, and how a bad one is refused."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from baton.core.errors import RequestError

MAX_JSON_DEPTH = 200  # the parser's own
MAX_REQUEST_CHOICES = 2048  # over all of a request's prompts
MAX_ID_CHARACTERS = 1024

_SURROGATE = re.compile("[\ud800-\udfff]")

JsonObject = dict[str, object]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
_Batch = Annotated[list[str | TokenIds], Field(min_length=1, fail_fast=True)]


def one_complaint(advice: str) -> WrapValidator:
    """For a union, whose own errors would put its members' names into the path of the field."""

    def check(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(advice) from None

    return WrapValidator(check)


ObjectOrText = Annotated[JsonObject | str, one_complaint("give an object, or one as JSON text")]


def _as_batch(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    if is_batch and len(value) > MAX_REQUEST_CHOICES:
        raise ValueError(f"it has {len(value):,} prompts; the limit is {MAX_REQUEST_CHOICES:,}")
    try:
        return validate(value if is_batch else [value])
    except ValidationError:
        raise ValueError("give a text, a list of token ids, or a list of either") from None


Prompts = Annotated[
    _Batch, WrapValidator(_as_batch, json_schema_input_type=str | TokenIds | _Batch)
]


class Schema(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class Body(Schema):
    model_config = ConfigDict(extra="allow")

    # Fields that would change the answer and that we do not implement, with the value that asks
    # for nothing. Ignoring them would be a wrong answer. Those we have never heard of are ignored.
    unsupported: ClassVar[Mapping[str, object]] = {"truncate_prompt_tokens": None}

    model: str | None = None
    cache_salt: str = Field("", max_length=MAX_ID_CHARACTERS)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        data = data.removeprefix(codecs.BOM_UTF8)  # of a file that was saved on Windows
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            raise _refusal(error, data) from error
        for name, value in (body.model_extra or {}).items():
            if name in cls.unsupported and value != cls.unsupported[name]:
                raise RequestError(f"{name} is not supported; leave it out", param=name)
        return body

    @property
    def is_slow(self) -> bool:
        """Whether preparing it can be costly, however short it is."""
        return False


class QueuedBody(Body):
    """Of a request that nodes work on."""

    request_id: str | None = Field(None, max_length=MAX_ID_CHARACTERS)
    user: str | None = Field(None, max_length=MAX_ID_CHARACTERS)
    priority: int = Field(0, ge=-(1 << 63), lt=1 << 63)

    def for_reply(self) -> JsonObject:
        """The fields that its reply reads, as JSON data. All that is bulky is left out."""
        given = self.model_fields_set & type(self).model_fields.keys()
        values = {name: getattr(self, name) for name in given}
        return {name: value for name, value in values.items() if isinstance(value, int | float)}


def _refusal(error: ValidationError, data: bytes) -> RequestError:
    first = error.errors(include_url=False, include_context=False)[0]
    field = ".".join(str(step) for step in first["loc"] if step != "[key]")
    problem = first["msg"].removeprefix("Value error, ")
    if "recursion limit" in problem:
        problem = f"its JSON is nested too deeply; the limit is {MAX_JSON_DEPTH} levels"
    elif "hex escape" in problem:
        problem = "it holds a lone surrogate, as when a text is cut within a character"
        with suppress(ValueError, RecursionError):
            field = ".".join(next(_surrogates(json.loads(data), ()), ()))
    elif isinstance(first["input"], int | float):
        problem += f", not {first['input']}"
    return RequestError(f"{field or 'the body'}: {problem}", param=field or None)


def _surrogates(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The paths to texts that hold one. Only Python's own parser lets them through."""
    if isinstance(value, str) and _SURROGATE.search(value):
        yield path
    elif isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(member, str | dict | list):
                yield from _surrogates(member, (*path, str(key)))
