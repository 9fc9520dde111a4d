"""A record's fields, or the reason why it has none."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from logprobe.corpus.files.record import Layout, Reading, Record
from logprobe.files.columns import folded, listed

_DEEPEST = 100
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class BadRecord(Exception):
    """Its message is the reason for setting the record aside."""


def fields_of(record: Record, layout: Layout, reading: Reading) -> dict[str, Any]:
    """The text is a string under the layout's column. Of a Parquet row that is all: the rest stays in its batch."""
    if record.fault:
        raise BadRecord(record.fault)
    text = _decoded(record.raw, None if layout.format == "parquet" else reading.encoding)
    if layout.format == "csv":
        return dict(zip(layout.header, record.cells, strict=False))
    if layout.format == "text" and reading.split:
        return {layout.column: _without_line_ends(text, layout.newline)}
    if layout.format != "jsonl":
        return {layout.column: text}
    fields = _object_in(text)
    if layout.column not in fields:
        raise BadRecord(f"there is no field {layout.column!r}, only {listed(fields) or 'an empty object'}")
    if not isinstance(value := fields[layout.column], str):
        raise BadRecord(f"the field {layout.column!r} is {'null' if value is None else 'not a string'}")
    return fields


def spelling_in(lines: Iterable[Record], reading: Reading) -> str:
    """How these lines of JSON spell the text column: as it was asked for if any does, else in another case."""
    keys: dict[str, Any] = {}
    for line in lines:
        with suppress(BadRecord):
            keys |= dict.fromkeys(_object_in(_decoded(line.raw, reading.encoding)))
        if reading.column in keys:
            return reading.column
    return next((key for key in keys if folded(key) == folded(reading.column)), reading.column)


def _decoded(raw: bytes, encoding: str | None) -> str:
    try:
        return raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise BadRecord(f"not valid {encoding or 'UTF-8'} at byte {error.start + 1:,} of the record") from None


def _without_line_ends(text: str, newline: str) -> str:
    """A line without its end, or a paragraph without the blank lines after it."""
    end = text.find(newline, len(text.rstrip()))
    return (text if end < 0 else text[:end]).removesuffix("\r")


def _object_in(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text.removeprefix("\ufeff"))  # files that were joined keep their marks
    except json.JSONDecodeError as error:
        raise BadRecord(f"not valid JSON at column {error.pos + 1:,} ({error.msg.removesuffix(' at')})") from None
    except ValueError:
        raise BadRecord("a number has too many digits") from None
    except RecursionError:
        raise BadRecord("the JSON is nested too deeply") from None
    if not isinstance(fields, dict):
        raise BadRecord("the line is not a JSON object")
    if text.count("[") + text.count("{") > _DEEPEST and _is_too_deep(fields):
        raise BadRecord("the JSON is nested too deeply")
    if _SURROGATE.search(text):
        try:
            json.dumps(fields, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise BadRecord("it holds half of a surrogate pair, which is not a character") from None
    return fields


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(_DEEPEST):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inside for item in items if isinstance(item, dict | list)]):
            return False
    return True
