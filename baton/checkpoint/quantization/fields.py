"""Fields that the configs of several quantization methods have."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, JsonValue

_GROUP_SIZE_MULTIPLE = 16


def _check_regex(pattern: str) -> str:
    try:
        re.compile(f"(?:{re.sub('^(re|[+-]):', '', pattern)})")
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from error
    return pattern


def _check_group_size(size: int) -> int:
    if size != -1 and (size <= 0 or size % _GROUP_SIZE_MULTIPLE):
        raise ValueError(f"it must be a multiple of {_GROUP_SIZE_MULTIPLE}, or -1 for whole rows")
    return size


def _check_unset(value: JsonValue) -> JsonValue:
    if value:
        raise ValueError("it changes what the layers compute, in a way that is not supported")
    return value


Unsupported = Annotated[JsonValue, AfterValidator(_check_unset)]
Pattern = Annotated[str, AfterValidator(_check_regex)]
GroupSize = Annotated[int, AfterValidator(_check_group_size)]  # of integer weights
Fp8Block = tuple[Literal[128], Literal[128]]
LOWER_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def group_size_or_none(size: int | None) -> int | None:
    """Returns None for a scale that covers a whole row, which configs write as -1."""
    return None if size == -1 else size
