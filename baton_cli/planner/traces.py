"""Reads request traces: CSV as in Azure's, and JSON lines as in Mooncake's."""

import codecs
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import dateutil.parser
from pydantic import TypeAdapter, ValidationError

from baton.core.errors import BatonError

_COLUMNS = {
    "time": ("timestamp",),
    "prompt": ("contexttokens", "inputlength"),
    "output": ("generatedtokens", "outputlength"),
}
_NUMBER = re.compile(r"\d+(\.\d+)?")
_TIME_OF_DAY = re.compile(r"\d{1,2}:[\d:.,]+( ?[AP]M)?", re.IGNORECASE)
_MINUTES = re.compile(r"\d{1,2}:\d\d[.,]\d+")  # what a spreadsheet leaves of a date with fractions
_IDS = TypeAdapter(tuple[int, ...])
_COUNT = re.compile(r"(\d+)(?:[.,]0{1,2})?|(\d{1,3}(?:[.,' \u00a0\u202f]\d{3})+)")


@dataclass(frozen=True)
class TracedRequest:
    arrival_s: float  # after the first
    prompt_tokens: int
    output_tokens: int
    prefix_ids: tuple[int, ...] = ()  # equal ids stand for equal stretches of prompt


class _Row(NamedTuple):
    line: int
    cells: dict[str, object]  # by column name, without case, spaces or underscores


class _BadRowError(Exception):
    def __init__(self, row: _Row, problem: str) -> None:
        super().__init__(f"line {row.line}: {problem}")


def read_trace(path: Path) -> list[TracedRequest]:
    """In order of arrival."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}") from error
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = re.split(r"\r\n|\r|\n", data.decode("utf-16" if is_wide else "utf-8-sig", "replace"))
    is_json = next((line for line in lines if line.strip()), "").lstrip().startswith("{")
    try:
        rows = list(_json_rows(lines) if is_json else _csv_rows(lines))
        if not rows:
            raise BatonError(
                f"{path} holds no requests; it should be CSV with the columns TIMESTAMP, "
                "ContextTokens and GeneratedTokens, or JSON lines with timestamp, input_length "
                "and output_length"
            )
        requests = [_request(row, s) for row, s in zip(rows, _arrivals_s(rows), strict=True)]
    except _BadRowError as error:
        raise BatonError(f"{path}, {error}") from error
    requests.sort(key=lambda request: request.arrival_s)
    return [replace(r, arrival_s=round(r.arrival_s - requests[0].arrival_s, 6)) for r in requests]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _json_rows(lines: list[str]) -> Iterator[_Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield _Row(number, {_plain(k): v for k, v in json.loads(line).items()})
            except (ValueError, AttributeError) as error:
                raise _BadRowError(_Row(number, {}), "it is not a JSON object") from error


def _csv_rows(lines: list[str]) -> Iterator[_Row]:
    header: list[str] = []
    for number, line in enumerate(lines, 1):
        if not header:  # titles may stand above it
            for delimiter in ",;\t|":
                names = [_plain(name) for name in line.split(delimiter)]
                if all(set(spellings) & set(names) for spellings in _COLUMNS.values()):
                    header = names
                    break
            continue
        [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        row = _Row(number, dict(zip(header, map(str.strip, cells), strict=False)))
        if any(cell.strip() for cell in cells[len(header) :]):
            raise _BadRowError(row, f"it has {len(cells)} cells, and the header {len(header)}")
        if any(row.cells.values()):
            yield row


def _cell(row: _Row, column: str) -> str:
    for name in _COLUMNS[column]:
        if row.cells.get(name) not in (None, ""):
            return str(row.cells[name]).strip()
    raise _BadRowError(row, f"it has no {column if column == 'time' else f'{column} length'}")


def _request(row: _Row, arrival_s: float) -> TracedRequest:
    def count(column: str) -> int:
        text = _cell(row, column)
        is_scientific = re.fullmatch(r"\d\.\d+E\+0\d", text, re.IGNORECASE)  # a spreadsheet's
        match = _COUNT.fullmatch(str(float(text)) if is_scientific else text)
        if not match or not (tokens := int(re.sub(r"\D", "", match[1] or match[2]))):
            raise _BadRowError(row, f"the {column} length {text!r} is not a whole number above 0")
        return tokens

    cell = row.cells.get("hashids") or ()
    try:
        ids = _IDS.validate_json(cell) if isinstance(cell, str) else _IDS.validate_python(cell)
    except ValidationError as error:
        raise _BadRowError(row, "hash_ids is not a list of whole numbers") from error
    return TracedRequest(arrival_s, count("prompt"), count("output"), ids)


def _arrivals_s(rows: list[_Row]) -> list[float]:
    return _numbers_s(rows) if _NUMBER.fullmatch(_cell(rows[0], "time")) else _dates_s(rows)


def _numbers_s(rows: list[_Row]) -> list[float]:
    """Milliseconds, unless their size shows them to be Unix times in another unit."""
    for row in rows:
        if not _NUMBER.fullmatch(text := _cell(row, "time")):
            raise _BadRowError(row, f"the time {text!r} is not a number, as the first is")
    times = [float(_cell(row, "time")) for row in rows]
    first = min(times)
    per_s = next((unit for unit in (1, 1e6, 1e9) if 1e9 <= first / unit < 4e9), 1e3)
    if per_s == 1e3 and 0 < max(times) - first < 1:  # such as a spreadsheet's days
        problem = "a bare number is milliseconds, so the whole trace would last less than one"
        raise _BadRowError(rows[-1], f"{problem}; write dates, or milliseconds")
    return [(time - first) / per_s for time in times]


def _dates_s(rows: list[_Row]) -> list[float]:
    """The whole file decides if days come first."""
    readings = [[_moment(row, day_first) for row in rows] for day_first in (False, True)]
    gaps = [[(moment - moments[0]).total_seconds() for moment in moments] for moments in readings]
    for row, one, other in zip(rows, *gaps, strict=True):
        if one != other:
            raise _BadRowError(
                row, f"{_cell(row, 'time')!r} may have its day or its month first; use YYYY-MM-DD"
            )
    for row, (before, gap) in zip(rows[1:], pairwise(gaps[0]), strict=True):
        if before - gap > 12 * 3600 and _TIME_OF_DAY.fullmatch(text := _cell(row, "time")):
            raise _BadRowError(row, f"{text!r} may be on the next day; write the dates too")
    return gaps[0]


def _moment(row: _Row, day_first: bool) -> datetime:
    text, moment = _cell(row, "time"), None
    if _MINUTES.fullmatch(text):
        raise _BadRowError(
            row, f"{text!r} has lost its date and hour; save the column as yyyy-mm-dd hh:mm:ss.000"
        )
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
    if moment is None and ":" in text:
        with suppress(ValueError, OverflowError):
            moment = dateutil.parser.parse(text, dayfirst=day_first and not text[:4].isdigit())
    if moment is None:
        raise _BadRowError(row, f"{text!r} is not a date and time")
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
