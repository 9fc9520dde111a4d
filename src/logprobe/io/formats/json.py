"""JSON Lines, and JSON documents. People use either suffix for both."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from logprobe.io import limits
from logprobe.io.columns import field_at, find_surrogate, fold_name, is_text_column_name
from logprobe.io.options import ReadOptions
from logprobe.io.record import Damage, Fault, Layout, Record, Records, too_long
from logprobe.io.sources import CHUNK_BYTES, Source
from logprobe.io.streams import DamagedStream, decoding_fault, line_encoding, read_all, read_head, read_lines

# The usual forms, Gemini's, and ShareGPT's.
_MESSAGE_KEYS = (*({"role", key} for key in ("content", "refusal", "tool_calls", "parts")), {"from", "value"})
_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")  # of the Responses API, which have no role
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SPACE = re.compile(r"[ \t\r\n]*")
_UNPARSED = (ValueError, RecursionError)
_CONTAINERS = {dict, list}
_FIRST_LINES = 20
_DECODER = json.JSONDecoder()


def open_json(source: Source, layout: Layout, options: ReadOptions) -> tuple[Layout, Records]:
    """Return the layout and the records of a file that has a record on each line, or is one document."""
    has_line_feed = b"\n" in read_head(source, layout, CHUNK_BYTES)  # then a CR is only space between values
    layout = replace(layout, format="jsonl", newline="\n" if has_line_feed else None)
    lines = (line for line in read_lines(source, layout, options) if line.fault or line.raw.strip())
    first = list(islice(lines, 2))
    if not first or (_are_lines(first, lines) if len(first) == 2 else _is_one_record(first[0], options)):
        return layout, _check_keys(read_json_lines(source, layout, options), source.name)
    layout = replace(layout, format="json", offset=0)
    return layout, _check_keys(read_json_document(source, layout, options), source.name)


def _check_keys(records: Records, name: str) -> Records:
    """Pass the records on, until a table of them would have too many columns or empty cells."""
    keys: set[str] = set()
    n_filled = 0
    for n_rows, record in enumerate(records, 1):
        if cells := record.cells:
            keys.update(cells)
            n_filled += len(cells)
        if len(keys) * n_rows - n_filled > limits.MAX_EMPTY_CELLS or len(keys) > limits.MAX_COLUMNS:
            limits.check_columns(name, len(keys))
            limits.check_empty_cells(name, len(keys) * n_rows, n_filled)
        yield record


def read_json_lines(source: Source, layout: Layout, options: ReadOptions) -> Records:
    encoding = line_encoding(layout.encoding)
    for line in read_lines(source, layout, options):
        if line.fault:
            yield line
            continue
        try:
            text = line.raw.decode(encoding).removeprefix("\ufeff")  # files that were joined keep their marks
            if text and not text.isspace():
                _set_cells(line, _parse_line(text), text)
        except _UNPARSED as error:
            line.fault = _fault_of(error, encoding)
        if line.cells is not None or line.fault:
            yield line


def read_json_document(source: Source, layout: Layout, options: ReadOptions) -> Records:
    """Yield the records of a document, which is read whole. The layout's offset counts records."""
    yield from islice(_read_document(source, layout, options), layout.offset, None)


def are_messages(values: Any) -> bool:
    """Say whether a value is a list of a conversation's messages."""
    first = values[0] if isinstance(values, list) and values else None
    if not isinstance(first, Mapping):
        return False
    return any(keys <= first.keys() for keys in _MESSAGE_KEYS) or str(first.get("type")) in _ITEM_TYPES


def _are_lines(first: list[Record], more: Iterator[Record]) -> bool:
    """Say whether a file is JSON Lines.

    A document's first line is no value by itself. Nor is a bad record, but whole objects follow that.
    """
    if _parse_or_none(first[0]) is not None or (first[0].fault and first[0].raw.startswith(b"{")):
        return True
    lines = [*first, *islice(more, _FIRST_LINES)]
    are_objects = [isinstance(_parse_or_none(line), dict) for line in lines]
    # In a document an object follows a bracket, a colon or a comma.
    ends = (line.raw.rstrip()[-1:] for line in lines)
    return any(is_object and end not in b"[:," for end, is_object in zip(ends, are_objects[1:], strict=False))


def _parse_line(line: str) -> Any:
    """Parse one line. The decoder's own search for space around a value takes as long as a short record's parsing."""
    if line[0] == "{":
        value, end = _DECODER.raw_decode(line.rstrip("\r\n"))
        if not line[end:].strip():
            return value
    return _DECODER.decode(line.rstrip("\r\n"))


def _parse_or_none(line: Record) -> Any:
    try:
        return json.loads(line.raw.decode(errors="replace"))
    except _UNPARSED:
        return None


def _is_one_record(line: Record, options: ReadOptions) -> bool:
    """Say whether a file's only line is a record, and not a document of several. A long one is not parsed twice."""
    if line.size > 1_000_000 or line.raw.lstrip().startswith(b"["):
        return False
    value = _parse_or_none(line)
    return value is None or _split_into_records(value, options)[:1] == [value]


def _read_document(source: Source, layout: Layout, options: ReadOptions) -> Records:
    encoding = line_encoding(layout.encoding)
    data = b""
    n_records = 0
    try:
        data = read_all(source, replace(layout, format="text", offset=0))
        text = data.decode(encoding).removeprefix("\ufeff")
        for line, typed, value in _parse_document(text, options):
            raw = typed.encode(encoding)
            record = Record(n_records, line, len(raw), raw, too_long(len(raw), options.max_bytes))
            if not record.fault:
                _set_cells(record, value, typed)
            yield record
            n_records += 1
    except DamagedStream as damage:
        yield Record(0, 1, 0, b"", damage.fault)
    except _UNPARSED as error:
        reason, fix = _fault_of(error, encoding)
        fault = Damage(f"{reason}, and the rest can't be read", fix)
        line = getattr(error, "lineno", 1)
        if isinstance(error, UnicodeDecodeError):
            line = data.count(b"\n", 0, error.start) + 1
        yield Record(n_records, line, 0, b"", fault)


def _parse_document(text: str, options: ReadOptions) -> Iterator[tuple[int | None, str, Any]]:
    """Yield each record's line, its JSON and its value. The JSON of an array's items is as it was typed."""
    at = _skip_space(text, 0)
    if not text.startswith("[", at) or _is_one_text(text, at):
        document = json.loads(text)
        for value in _split_into_records(document, options):
            yield None, text.strip() if value is document else json.dumps(value), value
        return
    line = 1
    counted = 0
    at = _skip_space(text, at + 1)
    while not text.startswith("]", at):
        line += text.count("\n", counted, at)
        counted = at
        try:
            value, end = _DECODER.raw_decode(text, at)
        except _UNPARSED as error:
            error.__dict__.setdefault("lineno", line)
            raise
        yield line, text[at:end], value
        at = _skip_space(text, end)
        if not text.startswith((",", "]"), at):
            raise json.JSONDecodeError("Expecting ',' delimiter", text, at)
        at = _skip_space(text, at + (text[at] == ","))
    if text[at + 1 :].strip():
        raise json.JSONDecodeError("Extra data", text, _skip_space(text, at + 1))


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _is_one_text(text: str, at: int) -> bool:
    """Say whether the array that begins at an index is a conversation or a list of token ids."""
    try:
        first = [_DECODER.raw_decode(text, _skip_space(text, at + 1))[0]]
    except _UNPARSED:
        return False
    return are_messages(first) or _are_ids(first)


def _split_into_records(document: Any, options: ReadOptions) -> list[Any]:
    """Return the records in a document.

    They may be a list under one key, or any of pandas' layouts by rows or by columns. Otherwise it is one record.
    """
    if not isinstance(document, dict):
        return [document]
    if document.keys() - {"index"} == {"columns", "data"} and _are_rows(document["data"], document["columns"]):
        return [dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"]]
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    nested = (field_at(document, str(name).split(".")) for name in options.named if "." in str(name))
    if any(map(are_messages, lists)) or any(isinstance(value, str) for value in nested):
        return [document]
    if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):
        return [document] if _has_text(document, options) else lists[0]
    if len(lists) == len(values) and len(set(map(len, lists))) == 1 and not all(map(_are_ids, lists)):
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if all(key.isdigit() for key in values[0]):
            return [{name: column[key] for name, column in document.items()} for key in values[0]]
        return [{"key": key} | record for key, record in document.items()]
    return [document]


def _are_ids(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(type(value) is int for value in values)


def _are_rows(data: Any, columns: Any) -> bool:
    if not (isinstance(data, list) and isinstance(columns, list)):
        return False
    return all(isinstance(row, list) and len(row) == len(columns) for row in data)


def _has_text(document: dict[str, Any], options: ReadOptions) -> bool:
    if options.named:
        return not set(map(fold_name, options.named)).isdisjoint(map(fold_name, document))
    return any(is_text_column_name(key) and isinstance(value, str) for key, value in document.items())


def _set_cells(record: Record, value: Any, text: str) -> None:
    """Give the record its fields, or the fault that keeps them out of a table."""
    if _are_ids(value):
        value = {"input_ids": value}
    if not isinstance(value, dict):
        if not (isinstance(value, str) or are_messages(value)):
            record.fault = Fault("it is not a JSON object or a string", 'Write it as {"text": "…"}.')
            return
        value = {"text": value}
    if len(text) > 2 * limits.MAX_DEPTH and _is_too_deep(value):
        record.fault = _fault_of(RecursionError(), "")
    elif len(value) > limits.MAX_COLUMNS:
        record.fault = Fault(f"it has more keys than the limit of {limits.MAX_COLUMNS:,}", "Put them in one object.")
    elif "\\" in text and _ESCAPED_SURROGATE.search(text) and find_surrogate(value):
        record.fault = Fault("it holds half of a surrogate pair, which is not a character", "Remove that half.")
    else:
        record.cells = value


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: Iterable[Any] = fields.values()
    for _ in range(limits.MAX_DEPTH):
        if _CONTAINERS.isdisjoint(map(type, level)):
            return False
        inside = (each.values() if type(each) is dict else each for each in level if type(each) in _CONTAINERS)
        level = list(chain.from_iterable(inside))
    return True


def _fault_of(error: Exception, encoding: str) -> Fault:
    if isinstance(error, UnicodeDecodeError):
        return decoding_fault(error, encoding)
    if isinstance(error, json.JSONDecodeError):
        return Fault(f"not valid JSON at column {error.colno:,} ({error.msg.removesuffix(' at')})", "Mend the line.")
    if isinstance(error, RecursionError):
        return Fault(f"the JSON is nested deeper than the limit of {limits.MAX_DEPTH} levels", "Flatten it.")
    digits = sys.get_int_max_str_digits()
    return Fault(f"a number has more digits than the limit of {digits:,}", "Write it as a string.")
