"""A record as a document: its text and its other fields, or the reason why it is set aside."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from logprobe.core.errors import LogprobeError
from logprobe.inputs.cells import NotText, clean_cell, clean_file_text, fault_of, text_of
from logprobe.inputs.conversations import ChatColumns, Conversation, is_conversation, parse_conversation
from logprobe.inputs.names import REPLY_NAMES
from logprobe.io.columns import field_at, find_field, fold_name, listed
from logprobe.io.options import ReadOptions
from logprobe.io.record import Doubt, Layout, Record, too_long

Field = tuple[str, ...]  # the text's column as a file spells it, and the keys of any field inside


class BadRecord(Exception):
    """Its message is the reason for setting the record aside."""


class Document(NamedTuple):
    text: str
    fields: dict[str, Any]  # of a row of Arrow's, only what is scored: the rest stays in its batch
    weight: int  # the work that it makes, in bytes. Even an empty document makes some.
    conversation: Conversation | None = None  # then a list of messages has become its JSON
    contexts: tuple[str, ...] = ()  # the cells of the context's columns


def field_in(layout: Layout, first_records: Iterable[Record], column: str, name: str, fix: str = "") -> Field:
    """A table must have the column. In JSON each record answers for itself."""
    keys = dict.fromkeys(key for record in first_records if isinstance(record.cells, dict) for key in record.cells)
    try:
        return find_field(layout.header or keys, column, name)
    except LogprobeError as error:
        if layout.header:
            raise LogprobeError(f"{error} {fix}".strip()) from None
        return tuple(column.split("."))


def document_of(
    record: Record, layout: Layout, field: Field, contexts: Sequence[Field], reading: ReadOptions, chat: bool = True
) -> Document:
    """`chat` is false for a run that began before conversations were read."""
    if record.fault:
        raise BadRecord(record.fault.reason)
    fields = _fields(record, layout, [field, *contexts])
    cell = field_at(fields, field)
    if cell is None and layout.format != "workbook":
        if field[0] not in fields:
            raise BadRecord(f"there is no field {field[0]!r}, only {listed(fields) or 'an empty object'}")
        raise BadRecord(f"the field {'.'.join(field)!r} is null")
    if record.doubts:
        cell = _settled(cell, record, field, reading)
    conversation = _conversation(cell, record, layout, field, contexts) if chat else None
    if conversation is not None and not isinstance(cell, str):
        cell = json.dumps(cell, ensure_ascii=False, default=str)
    text = _text(cell, field)
    before: tuple[str, ...] = ()
    if contexts and conversation is None:
        before = tuple(_text(_settled(field_at(fields, own), record, own, reading), own) for own in contexts)
    size = record.size or len("".join([text, *before]).encode())
    if fault := too_long(size, reading.max_bytes):
        raise BadRecord(fault.reason)
    if layout.has_cells and not reading.as_typed:
        text = clean_cell(text)
        before = tuple(map(clean_cell, before))
    elif layout.format == "text" and not reading.as_typed:
        text = clean_file_text(text)
    return Document(text, fields, size + 16, conversation, before)


def _settled(cell: Any, record: Record, field: Field, reading: ReadOptions) -> Any:
    refused = ("fault",) if reading.as_typed else ("fault", "ambiguous")
    for doubt in record.doubts:
        if doubt.column == field[0] and doubt.effect in refused:
            raise BadRecord(fault_of(doubt).reason)
        if doubt.column == field[0] and doubt.effect == "missing":
            cell = None
    return cell


def _text(cell: Any, field: Field) -> str:
    try:
        return text_of(cell)
    except NotText as error:
        raise BadRecord(f"the field {'.'.join(field)!r} {error}") from None


def doubts_about(record: Record, field: Field) -> list[Doubt]:
    return [doubt for doubt in record.doubts if doubt.column == field[0] and doubt.effect == "missing"]


def all_fields(records: Iterable[Record], layout: Layout) -> Iterator[dict[str, Any]]:
    """Yield every field of each record that can be read."""
    for record in records:
        with suppress(BadRecord):
            if not record.fault:
                yield _fields(record, layout, [(name,) for name in layout.header])


def _conversation(
    cell: Any, record: Record, layout: Layout, field: Field, contexts: Sequence[Field]
) -> Conversation | None:
    """None for a plain text. A column called text may hold the JSON of messages as it may any other string."""
    is_plain = isinstance(cell, str) and field[-1] == "text"
    has_messages = not is_plain and is_conversation(cell)
    if contexts:
        fields = _fields(record, layout, contexts)
        has_messages |= any(is_conversation(field_at(fields, own)) for own in contexts)
    if not (has_messages or fold_name(field[0]) in REPLY_NAMES):
        return None
    named = {".".join(own): own for own in contexts}
    try:
        companions = ChatColumns.among(layout.header or record.cells, [field[0]], list(named))
    except LogprobeError:
        if has_messages:
            raise
        return None
    used = {name: named.get(name, (name,)) for name in companions.names}
    fields = _fields(record, layout, list(used.values()))
    row = {name: field_at(fields, own) for name, own in used.items()}
    if layout.in_batches:
        row = {name: _as_array(value) for name, value in row.items()}
        cell = _as_array(cell)
    if not (
        has_messages
        or (fold_name(companions.prompt) in ("prompt", "input") and is_conversation(row[companions.prompt]))
    ):
        return None
    try:
        return parse_conversation(cell, row, companions, "it")
    except LogprobeError as error:
        raise BadRecord(str(error).rstrip(".")) from None


def _as_array(cell: Any) -> Any:
    """As `read` has a list from Arrow, which shows that its objects are padded with nulls."""
    return np.fromiter(cell, object) if isinstance(cell, list) else cell


def _fields(record: Record, layout: Layout, wanted: Sequence[Field]) -> dict[str, Any]:
    if isinstance(record.cells, dict):
        return record.cells
    if not layout.in_batches:
        return dict(zip(layout.header, record.cells, strict=True))
    batch, row = record.cells
    try:
        return {own[0]: batch.column(own[0])[row].as_py() for own in wanted}
    except (OverflowError, ValueError):
        raise BadRecord(f"{wanted[0][0]!r} holds a date outside the years 1 to 9999") from None
