"""A record as a document: its text and its other fields, or the reason why it is set aside."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from logprobe.errors import LogprobeError
from logprobe.files.columns import field_at, find_field, listed
from logprobe.files.record import Doubt, Layout, Record, too_long
from logprobe.text.cells import EDGE_SPACE, NotText, fault_of, has_edge_space, stored_number, text_of

Field = tuple[str, ...]  # the text's column as a file spells it, and the keys of any field inside


class BadRecord(Exception):
    """Its message is the reason for setting the record aside."""


class Document(NamedTuple):
    text: str
    fields: dict[str, Any]  # of a Parquet row, only the text's column: the rest stays in its batch
    weight: int  # the work that it makes, in bytes. Even an empty document makes some.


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


def document_of(record: Record, layout: Layout, field: Field, max_bytes: int | None) -> Document:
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
    try:
        text = text_of(cell)
    except NotText as error:
        raise BadRecord(f"the field {'.'.join(field)!r} {error}") from None
    size = record.size or len(text.encode())
    if fault := too_long(size, max_bytes):
        raise BadRecord(fault.reason)
    return Document(text, fields, size + 16)


def doubts_about(document: Document, record: Record, layout: Layout, field: Field) -> list[Doubt]:
    doubts = [doubt for doubt in record.doubts if doubt.column == field[0] or doubt.effect == "note"]
    if layout.hides_formats and document.text and not isinstance(document.fields[field[0]], str):
        doubts.append(stored_number(field[0]))
    if layout.format != "text" and has_edge_space(document.text, in_grid=layout.format in ("csv", "workbook")):
        doubts.append(Doubt(".".join(field), EDGE_SPACE))
    return doubts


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
