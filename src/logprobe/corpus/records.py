"""Turn one record at a time into a document, by the rules that `read` has for a whole table."""

import json
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError, Place
from logprobe.corpus.manifest import Column
from logprobe.corpus.options import ContextOptions
from logprobe.inputs.cells import NotText, clean_cell, clean_file_text, fault_of, text_of
from logprobe.inputs.columns import infer_context
from logprobe.inputs.conversations import ChatColumns, Conversation, is_conversation, parse_conversation
from logprobe.inputs.documents import Documents, add_prompts, documents_from_cells, with_media
from logprobe.inputs.media import Attached, MediaReader, span_columns
from logprobe.inputs.names import REPLY_NAMES, may_have_context
from logprobe.inputs.roles import ContextTemplate, Roles
from logprobe.io.columns import field_at, find_field, fold_name, listed
from logprobe.io.media import Medium
from logprobe.io.numbers import parse_numbers
from logprobe.io.options import ReadOptions
from logprobe.io.reader import read_records
from logprobe.io.record import Layout, Record, too_long
from logprobe.io.sources import Source
from logprobe.io.table import Origin, Table, make_frame

_FIRST_RECORDS = 200  # that show which columns are the context
_BYTES_A_RECORD = 16  # of work, which even an empty document makes
_BYTES_A_MEDIUM = 500  # few enough that the texts of one image are seldom parted
_HELD_TO_A_BYTE = 500  # a file that is held in memory counts too, so that a batch holds at most some 60 MB
_MEDIA_KNOWN = 64


class BadRecord(Exception):
    """The message is the reason for setting the record aside."""


class ParsedRecord(NamedTuple):
    text: str  # of a conversation, its JSON
    fields: dict[str, Any]  # of a row of Arrow's, only what is scored: the rest stays in its batch
    weight: int  # the work that it makes, in bytes
    conversation: Conversation | None = None
    contexts: tuple[str, ...] = ()  # the cells of the context's columns
    media: Attached = ()


class RecordMedia:
    """Finds the images and recordings of one file's records."""

    def __init__(self, source: Source, layout: Layout, options: ContextOptions) -> None:
        self._file = source.url
        self._layout = layout
        self._columns = options.media_columns
        self._reader = MediaReader(options.language, options.fetch, protects_files=False)
        for _, name in self._columns if layout.header else ():
            find_field(layout.header, name, source.name)

    def add_to(self, parsed: ParsedRecord, record: Record) -> ParsedRecord:
        """Return a record with its media, which have been decoded, or raise `BadRecord`."""
        if not self._columns and parsed.conversation is None:
            return parsed
        self._reader.forget_beyond(_MEDIA_KNOWN)
        conversation, media = parsed.conversation, cast(Attached, ())
        try:
            for kind, name in self._columns:
                media += self._read(kind, name, record)
            if conversation is not None:
                conversation, media = self._reader.attach(conversation, media, self._file)
        except LogprobeError as error:
            raise BadRecord(str(error).removeprefix("it: ").rstrip(".")) from None
        held = sum(len(each.source) for each in media if isinstance(each.source, bytes))
        weight = parsed.weight + _BYTES_A_MEDIUM * len(media) + held // _HELD_TO_A_BYTE
        return parsed._replace(conversation=conversation, media=media, weight=weight)

    def _read(self, kind: Medium, name: str, record: Record) -> Attached:
        names = self._layout.header or record.cells
        column = find_field(names, name, "the record")
        edges = span_columns(names if kind == "audio" else ())
        fields = _read_fields(record, self._layout, [column, *((each,) for each in edges if each is not None)])
        start, end = (_seconds(each, fields.get(each)) for each in edges)
        return self._reader.read(kind, field_at(fields, column), self._file, (start, end))


def _seconds(name: Any, cell: Any) -> float | None:
    try:
        seconds = np.nan if cell is None else parse_numbers(pd.Series([cell]), lambda _: Place("record", 0))[0]
    except LogprobeError:
        raise BadRecord(f"the field {name!r} is no number of seconds") from None
    return None if np.isnan(seconds) else float(seconds)


@dataclass(frozen=True)
class RecordParser:
    """Parses the records of one file."""

    layout: Layout
    field: Column  # of the text
    contexts: Sequence[Column]
    reading: ReadOptions
    media: RecordMedia | None = None

    def parse(self, record: Record) -> ParsedRecord:
        """Return a record's text and context, or raise `BadRecord`."""
        if record.fault:
            raise BadRecord(record.fault.reason)
        layout, field = self.layout, self.field
        fields = _read_fields(record, layout, [field, *self.contexts])
        cell = field_at(fields, field)
        if cell is None and layout.format != "workbook":
            if field[0] not in fields:
                raise BadRecord(f"there is no field {field[0]!r}, only {listed(fields) or 'an empty object'}")
            raise BadRecord(f"the field {'.'.join(field)!r} is null")
        if record.doubts:
            cell = self._apply_doubts(cell, record, field)
        conversation = self._parse_conversation(cell, record, fields)
        if conversation is not None and not isinstance(cell, str):
            cell = json.dumps(cell, ensure_ascii=False, default=str)
        text = _as_text(cell, field)
        contexts: tuple[str, ...] = ()
        if self.contexts and conversation is None:
            cells = (self._apply_doubts(field_at(fields, column), record, column) for column in self.contexts)
            contexts = tuple(map(_as_text, cells, self.contexts))
        size = record.size or len("".join([text, *contexts]).encode())
        if fault := too_long(size, self.reading.max_bytes):
            raise BadRecord(fault.reason)
        if layout.has_cells and not self.reading.as_typed:
            text = clean_cell(text)
            contexts = tuple(map(clean_cell, contexts))
        elif layout.format == "text" and not self.reading.as_typed:
            text = clean_file_text(text)
        parsed = ParsedRecord(text, fields, size + _BYTES_A_RECORD, conversation, contexts)
        return parsed if self.media is None else self.media.add_to(parsed, record)

    def _apply_doubts(self, cell: Any, record: Record, column: Column) -> Any:
        """Refuse a cell that the reader found faulty, and empty one that it found missing."""
        refused = ("fault",) if self.reading.as_typed else ("fault", "ambiguous")
        for doubt in record.doubts:
            if doubt.column == column[0] and doubt.effect in refused:
                raise BadRecord(fault_of(doubt).reason)
            if doubt.column == column[0] and doubt.effect == "missing":
                cell = None
        return cell

    def _parse_conversation(self, cell: Any, record: Record, fields: dict[str, Any]) -> Conversation | None:
        """Return None for a plain text. A column called text may hold the JSON of messages as any other string."""
        is_plain = isinstance(cell, str) and self.field[-1] == "text"
        has_messages = not is_plain and is_conversation(cell)
        if self.contexts:
            has_messages |= any(is_conversation(field_at(fields, column)) for column in self.contexts)
        if not (has_messages or fold_name(self.field[0]) in REPLY_NAMES):
            return None
        named = {".".join(column): column for column in self.contexts}
        try:
            chat_columns = ChatColumns.among(self.layout.header or record.cells, [self.field[0]], list(named))
        except LogprobeError:
            if has_messages:
                raise
            return None
        used = {name: named.get(name, (name,)) for name in chat_columns.names}
        fields = _read_fields(record, self.layout, list(used.values()))
        row = {name: field_at(fields, column) for name, column in used.items()}
        if self.layout.in_batches:
            row = {name: _as_array(value) for name, value in row.items()}
            cell = _as_array(cell)
        prompt = chat_columns.prompt
        if not (has_messages or (fold_name(prompt) in ("prompt", "input") and is_conversation(row[prompt]))):
            return None
        try:
            return parse_conversation(cell, row, chat_columns)
        except LogprobeError as error:
            raise BadRecord(str(error).rstrip(".")) from None


def _read_fields(record: Record, layout: Layout, wanted: Sequence[Column]) -> dict[str, Any]:
    if isinstance(record.cells, dict):
        return record.cells
    if not layout.in_batches:
        return dict(zip(layout.header, record.cells, strict=True))
    batch, row = record.cells
    try:
        return {column[0]: batch.column(column[0])[row].as_py() for column in wanted}
    except (OverflowError, ValueError):
        raise BadRecord(f"{wanted[0][0]!r} holds a date outside the years 1 to 9999") from None


def _as_text(cell: Any, column: Column) -> str:
    try:
        return text_of(cell)
    except NotText as error:
        raise BadRecord(f"the field {'.'.join(column)!r} {error}") from None


def _as_array(cell: Any) -> Any:
    """Return a list from Arrow as `read` has it, which shows that its objects are padded with nulls."""
    return np.fromiter(cell, object) if isinstance(cell, list) else cell


def context_names(options: ContextOptions) -> list[str]:
    """Return the columns that the context is made of."""
    template = options.context_template
    return options.context_column if template is None else ContextTemplate.parse(template).names


def with_inferred_context(options: ContextOptions, source: Source, reading: ReadOptions) -> ContextOptions:
    """Return the options with the columns that `read` would take for the context, by a file's first records."""
    column = reading.named[0]
    if context_names(options) or not (options.context or may_have_context(column)):
        return options
    if (frame := first_records(source, reading)) is None:
        return options
    table = Table(frame, [Origin("", "", [])])
    columns, template, context = infer_context(table, column, options.context, options.as_typed)
    return options.replace(context_column=columns, context_template=template, context=context)


def first_records(source: Source, reading: ReadOptions) -> pd.DataFrame | None:
    """Return a file's first good records with all their fields, or None for plain text."""
    layout, records = read_records(source, reading)
    rows = []
    with closing(records):
        for record in islice(records, _FIRST_RECORDS):
            with suppress(BadRecord):
                if not record.fault:
                    rows.append(_read_fields(record, layout, [(name,) for name in layout.header]))
    return None if layout.format == "text" else make_frame(rows)


def to_documents(records: list[ParsedRecord], options: ContextOptions) -> Documents:
    """Return records, which are all texts or all conversations, as a batch for the driver."""
    media = [each.media for each in records]
    return with_media(_without_media(records, options), media if options.media_columns or any(media) else None)


def _without_media(records: list[ParsedRecord], options: ContextOptions) -> Documents:
    if conversations := [each.conversation for each in records if each.conversation is not None]:
        Roles([], context_template=options.context_template).check_no_template("A conversation")
        if options.context:
            conversations = add_prompts(conversations, [options.context] * len(conversations))
        return Documents([], conversations=conversations, as_typed=options.as_typed)
    texts = [each.text for each in records]
    cells = [[each.contexts[i] for each in records] for i in range(len(context_names(options)))]
    template = options.context_template
    return documents_from_cells(texts, cells, template, options.context, options.joiner, options.as_typed)
