"""Reads a checkpoint's JSON files into typed objects, or says what is wrong with them."""

from pathlib import Path
from typing import TypeVar

from pydantic import JsonValue, TypeAdapter, ValidationError

from baton.core.errors import BatonError

T = TypeVar("T")
JsonObject = dict[str, JsonValue]


def parse(kind: type[T], text: str, source: str) -> T:
    try:
        return TypeAdapter(kind).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        found = f" (found {first['input']!r})" if where and first["type"] != "missing" else ""
        problem = first["msg"].removeprefix("Value error, ")
        raise BatonError(f"{source}: {where + ': ' if where else ''}{problem}{found}") from error


def read(kind: type[T], path: Path, *, if_missing: str | None = None) -> T:
    return parse(kind, read_text(path, if_missing=if_missing), str(path))


def read_text(path: Path, *, if_missing: str | None = None) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError as error:
        if if_missing is None:
            raise BatonError(f"{path.parent} has no {path.name}") from error
        return if_missing
    except (OSError, UnicodeError) as error:
        raise BatonError(f"cannot read {path}: {error}") from error


def without_nulls(values: JsonObject) -> JsonObject:
    return {key: value for key, value in values.items() if value is not None}
