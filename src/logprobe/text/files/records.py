"""JSON and JSON Lines."""

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd

from logprobe.errors import LogprobeError
from logprobe.files.columns import folded, is_usual_name
from logprobe.text.chat import is_conversation
from logprobe.text.files.table import Reading, Table, column_of, numbered


def read_json(text: str, name: str, reading: Reading) -> Table:
    """One JSON document, or one on each line: people use either suffix for both."""
    if not text.strip():
        raise LogprobeError(f"{name} is empty. Give a file with a record for each row.")
    try:
        document = json.loads(text)
    except RecursionError:
        raise LogprobeError(f"{name} is nested too deeply to be a table. Write a flat object for each row.") from None
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or "\n" in text[: error.pos].strip():
            raise _broken(name, error.lineno, error) from None
        return _read_lines(text, name)
    records = _records_in(document, reading)
    return _table(records, "record", range(1, len(records) + 1), name)


def _read_lines(text: str, name: str) -> Table:
    records, numbers = [], []
    for number, line in enumerate(text.split("\n" if "\n" in text else "\r"), 1):
        if line.strip():
            try:
                records.append(json.loads(line))
            except json.JSONDecodeError as error:
                raise _broken(name, number, error) from None
            numbers.append(number)
    return _table(records, "line", numbers, name)


def _broken(name: str, line: int, error: json.JSONDecodeError) -> LogprobeError:
    return LogprobeError(f"{name}, line {line:,}, column {error.colno:,}: not valid JSON ({error.msg}). Mend the line.")


def _records_in(document: Any, reading: Reading) -> list[Any]:
    """A list of records, alone or under one key; a list or mapping for each column, as pandas writes; or one record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) and not is_conversation(document) else [document]
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    if any(map(is_conversation, lists)):
        return [document]
    if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):
        has_text = not reading.named and any(is_usual_name(k) and isinstance(v, str) for k, v in document.items())
        return [document] if has_text or set(map(folded, reading.named)) & set(map(folded, document)) else lists[0]
    if len(lists) == len(values) and len(set(map(len, lists))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if all(key.isdigit() for key in values[0]):
            return [{name: column[key] for name, column in document.items()} for key in values[0]]
        return [{"key": key} | record for key, record in document.items()]
    return [document]


def _table(records: list[Any], unit: str, numbers: Sequence[int], name: str) -> Table:
    place = numbered(unit, numbers, name)
    for i, record in enumerate(records):
        if isinstance(record, str) or is_conversation(record):
            records[i] = {"text": record}
        elif not isinstance(record, dict):
            raise LogprobeError(f'{place(i)} is not an object or a string. Write it as {{"text": "…"}}.')
    keys = dict.fromkeys(key for record in records for key in record)
    columns = {key: column_of([record.get(key) for record in records], name) for key in keys}
    return Table(name, pd.DataFrame(columns), place)
