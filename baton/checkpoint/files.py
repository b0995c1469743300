"""Reads a checkpoint's JSON files into typed objects, or says what is wrong with them."""

from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from baton.core.errors import BatonError

T = TypeVar("T")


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
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError as error:
        if if_missing is None:
            raise BatonError(f"{path.parent} has no {path.name}") from error
        text = if_missing
    except (OSError, UnicodeError) as error:
        raise BatonError(f"cannot read {path}: {error}") from error
    return parse(kind, text, str(path))
