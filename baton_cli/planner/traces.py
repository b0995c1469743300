"""Reads request traces: CSV as in Azure's, and JSON lines as in Mooncake's."""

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
    "prompt length": ("contexttokens", "inputlength"),
    "output length": ("generatedtokens", "outputlength"),
}
_COMMENT = re.compile(r"\s*(#|//|/\*)")
_JSON_ARRAY = re.compile(r"\s*\[\s*([\[\]{]|$)")
_NUMBER = re.compile(r"\d+(\.\d+)?")
_TIME_OF_DAY = re.compile(r"\d{1,2}:[\d:.,]+( ?[AP]M)?", re.IGNORECASE)
_MINUTES = re.compile(r"\d{1,2}:\d\d[.,]\d+")  # what a spreadsheet leaves of a date with fractions
_COUNT = re.compile(r"(\d+)(?:[.,]0{1,2})?|(\d{1,3}(?:[.,' \u00a0\u202f]\d{3})+)")
_IDS = TypeAdapter(tuple[int, ...])


@dataclass(frozen=True)
class TracedRequest:
    """The arrival time and the lengths of one request, without its tokens."""

    arrival_s: float  # since the first request
    prompt_tokens: int
    output_tokens: int
    prefix_ids: tuple[int, ...] = ()  # one for each 512 prompt tokens; equal ids mean equal tokens


class _TraceRow(NamedTuple):
    line: int
    cells: dict[str, object]  # by normalized column name


class _LineError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_trace(path: Path) -> list[TracedRequest]:
    """Returns the file's requests in order of arrival."""
    try:
        rows = list(_parse_rows(path.read_text(encoding="utf-8-sig").split("\n")))
        if not rows:
            raise BatonError(
                f"{path} holds no requests; it should be CSV with the columns TIMESTAMP, "
                "ContextTokens and GeneratedTokens, or JSON lines with timestamp, input_length "
                "and output_length"
            )
        is_numeric = _NUMBER.fullmatch(_cell(rows[0], "time"))
        arrivals_s = _numeric_arrivals_s(rows) if is_numeric else _dated_arrivals_s(rows)
        requests = sorted(map(_parse_request, rows, arrivals_s), key=lambda r: r.arrival_s)
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BatonError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except _LineError as error:
        raise BatonError(f"{path}, {error}") from error
    return [replace(r, arrival_s=round(r.arrival_s - requests[0].arrival_s, 6)) for r in requests]


def _parse_rows(all_lines: list[str]) -> Iterator[_TraceRow]:
    """Tells JSON lines from CSV by the first line that is not blank or a comment."""
    lines = [(number, line) for number, line in enumerate(all_lines, 1) if line.strip()]
    number, first = next((each for each in lines if not _COMMENT.match(each[1])), (0, ""))
    if _JSON_ARRAY.match(first):
        raise _LineError(number, "it starts a JSON array; write one object a line, as jq -c '.[]'")
    return _json_rows(lines) if first.lstrip().startswith("{") else _csv_rows(lines)


def _normalize(column: str) -> str:
    return re.sub(r"[\W_]", "", column).lower()


def _json_rows(lines: list[tuple[int, str]]) -> Iterator[_TraceRow]:
    for number, line in lines:
        if _COMMENT.match(line):
            raise _LineError(number, "it is a comment, which JSON lines cannot have; remove it")
        try:
            yield _TraceRow(number, {_normalize(k): v for k, v in json.loads(line).items()})
        except (ValueError, AttributeError) as error:
            raise _LineError(number, "it is not a JSON object") from error


def _csv_rows(lines: list[tuple[int, str]]) -> Iterator[_TraceRow]:
    header: list[str] = []
    for number, line in lines:
        if not header:  # titles and comments above the header are skipped
            for delimiter in ",;\t|":
                names = [_normalize(name) for name in line.split(delimiter)]
                if all(set(spellings) & set(names) for spellings in _COLUMNS.values()):
                    header = names
                    break
            continue
        if _COMMENT.match(line):
            raise _LineError(number, "it is a comment below the header; remove it")
        [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        if any(cell.strip() for cell in cells[len(header) :]):
            raise _LineError(number, f"it has {len(cells)} cells, and the header {len(header)}")
        row = _TraceRow(number, dict(zip(header, map(str.strip, cells), strict=False)))
        if any(row.cells.values()):
            yield row


def _cell(row: _TraceRow, column: str) -> str:
    for name in _COLUMNS[column]:
        if row.cells.get(name) not in (None, ""):
            return str(row.cells[name]).strip()
    raise _LineError(row.line, f"it has no {column}")


def _parse_request(row: _TraceRow, arrival_s: float) -> TracedRequest:
    def count(column: str) -> int:
        text = _cell(row, column)
        is_scientific = re.fullmatch(r"\d\.\d+E\+0\d", text, re.IGNORECASE)  # from a spreadsheet
        match = _COUNT.fullmatch(str(float(text)) if is_scientific else text)
        if not match or not (tokens := int(re.sub(r"\D", "", match[1] or match[2]))):
            raise _LineError(row.line, f"the {column} {text!r} is not a whole number above 0")
        return tokens

    cell = row.cells.get("hashids") or ()
    try:
        ids = _IDS.validate_json(cell) if isinstance(cell, str) else _IDS.validate_python(cell)
    except ValidationError as error:
        raise _LineError(row.line, "hash_ids is not a list of whole numbers") from error
    return TracedRequest(arrival_s, count("prompt length"), count("output length"), ids)


def _numeric_arrivals_s(rows: list[_TraceRow]) -> list[float]:
    """Reads the times as milliseconds, unless their size fits Unix time in another unit."""
    for row in rows:
        if not _NUMBER.fullmatch(text := _cell(row, "time")):
            raise _LineError(row.line, f"the time {text!r} is not a number, as the first is")
    times = [float(_cell(row, "time")) for row in rows]
    first = min(times)
    per_s = next((unit for unit in (1, 1e6, 1e9) if 1e9 <= first / unit < 4e9), 1e3)
    if per_s == 1e3 and 0 < max(times) - first < 1:  # such as a spreadsheet's days
        problem = "a bare number is milliseconds, so the whole trace would last less than one"
        raise _LineError(rows[-1].line, f"{problem}; write dates, or milliseconds")
    return [(time - first) / per_s for time in times]


def _dated_arrivals_s(rows: list[_TraceRow]) -> list[float]:
    """Reads the dates both day first and month first, and refuses them if that matters."""
    readings = [[_parse_date(row, day_first) for row in rows] for day_first in (False, True)]
    offsets_s = [[(date - dates[0]).total_seconds() for date in dates] for dates in readings]
    for row, month_first_s, day_first_s in zip(rows, *offsets_s, strict=True):
        if month_first_s != day_first_s:
            problem = "may have its day or its month first; use YYYY-MM-DD"
            raise _LineError(row.line, f"{_cell(row, 'time')!r} {problem}")
    for row, (previous_s, offset_s) in zip(rows[1:], pairwise(offsets_s[0]), strict=True):
        if previous_s - offset_s > 12 * 3600 and _TIME_OF_DAY.fullmatch(text := _cell(row, "time")):
            raise _LineError(row.line, f"{text!r} may be on the next day; write the dates too")
    return offsets_s[0]


def _parse_date(row: _TraceRow, day_first: bool) -> datetime:
    text, date = _cell(row, "time"), None
    if _MINUTES.fullmatch(text):
        problem = "has lost its date and hour; save the column as yyyy-mm-dd hh:mm:ss.000"
        raise _LineError(row.line, f"{text!r} {problem}")
    with suppress(ValueError):
        date = datetime.fromisoformat(text)
    if date is None and ":" in text:
        with suppress(ValueError, OverflowError):
            date = dateutil.parser.parse(text, dayfirst=day_first and not text[:4].isdigit())
    if date is None:
        raise _LineError(row.line, f"{text!r} is not a date and time")
    return date if date.tzinfo else date.replace(tzinfo=UTC)
