"""A record as a document: its text and its other fields, or the reason why it is set aside."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from logprobe.errors import LogprobeError
from logprobe.files.columns import field_at, find_field, folded, listed
from logprobe.files.record import Doubt, Layout, Record, too_long
from logprobe.text.cells import EDGE_SPACE, NotText, fault_of, has_edge_space, stored_number, text_of
from logprobe.text.chat import Conversation, is_conversation
from logprobe.text.chat_columns import REPLY_NAMES, Companions, conversation_of

Field = tuple[str, ...]  # the text's column as a file spells it, and the keys of any field inside


class BadRecord(Exception):
    """Its message is the reason for setting the record aside."""


class Document(NamedTuple):
    text: str
    fields: dict[str, Any]  # of a Parquet row, only the text's column: the rest stays in its batch
    weight: int  # the work that it makes, in bytes. Even an empty document makes some.
    conversation: Conversation | None = None  # then a list of messages has become its JSON


def text_field(layout: Layout, first_records: Iterable[Record], column: str, name: str) -> Field:
    """A table must have the column. In JSON each record answers for itself."""
    if layout.format == "text":
        return layout.header
    keys = dict.fromkeys(key for record in first_records if isinstance(record.cells, dict) for key in record.cells)
    try:
        return find_field(layout.header or keys, column, name)
    except LogprobeError as error:
        if layout.header:
            raise LogprobeError(f"{error} Name the text column with --column.") from None
        return tuple(column.split("."))


def document_of(record: Record, layout: Layout, field: Field, max_bytes: int | None, chat: bool = True) -> Document:
    """`chat` is false for a run that began before conversations were read."""
    if record.fault:
        raise BadRecord(record.fault.reason)
    fields = _fields(record, layout, field)
    cell = field_at(fields, field)
    if cell is None and layout.format != "workbook":
        if field[0] not in fields:
            raise BadRecord(f"there is no field {field[0]!r}, only {listed(fields) or 'an empty object'}")
        raise BadRecord(f"the field {'.'.join(field)!r} is null")
    for doubt in record.doubts:
        if doubt.column == field[0] and doubt.effect == "fault":
            raise BadRecord(fault_of(doubt).reason)
        if doubt.column == field[0] and doubt.effect == "missing":
            cell = None
    conversation = _conversation(cell, record, layout, field) if chat else None
    if conversation is not None and not isinstance(cell, str):
        cell = json.dumps(cell, ensure_ascii=False, default=str)
    try:
        text = text_of(cell)
    except NotText as error:
        raise BadRecord(f"the field {'.'.join(field)!r} {error}") from None
    size = record.size or len(text.encode())
    if fault := too_long(size, max_bytes):
        raise BadRecord(fault.reason)
    return Document(text, fields, size + 16, conversation)


def doubts_about(document: Document, record: Record, layout: Layout, field: Field) -> list[Doubt]:
    doubts = [doubt for doubt in record.doubts if doubt.column == field[0] or doubt.effect == "note"]
    if layout.hides_formats and document.text and not isinstance(document.fields[field[0]], str):
        doubts.append(stored_number(field[0]))
    if layout.format != "text" and has_edge_space(document.text, in_grid=layout.format in ("csv", "workbook")):
        doubts.append(Doubt(".".join(field), EDGE_SPACE))
    return doubts


def _conversation(cell: Any, record: Record, layout: Layout, field: Field) -> Conversation | None:
    """None for a plain text. A column called text may hold the JSON of messages as it may any other string."""
    if isinstance(cell, str) and field[-1] == "text":
        return None
    has_messages = is_conversation(cell)
    if not (has_messages or folded(field[0]) in REPLY_NAMES):
        return None
    if layout.format == "parquet":
        batch, number = record.cells
        companions = Companions.among(batch.schema.names, [field[0]], [])
        row = {name: _as_array(batch.column(name)[number].as_py()) for name in companions.names}
        cell = _as_array(cell)
    else:
        row = _fields(record, layout, field)
        companions = Companions.among(row, [field[0]], [])
    if not (has_messages or (folded(companions.prompt) == "prompt" and is_conversation(row[companions.prompt]))):
        return None
    try:
        return conversation_of(cell, row, companions, "it")
    except LogprobeError as error:
        raise BadRecord(str(error).rstrip(".")) from None


def _as_array(cell: Any) -> Any:
    """As `read` has a list from Arrow, which shows that its objects are padded with nulls."""
    return np.fromiter(cell, object) if isinstance(cell, list) else cell


def _fields(record: Record, layout: Layout, field: Field) -> dict[str, Any]:
    if isinstance(record.cells, dict):
        return record.cells
    if layout.format != "parquet":
        return dict(zip(layout.header, record.cells, strict=True))
    batch, row = record.cells
    try:
        return {field[0]: batch.column(field[0])[row].as_py()}
    except (OverflowError, ValueError):
        raise BadRecord(f"{field[0]!r} holds a date outside the years 1 to 9999") from None
