"""The first reading of every file, before any is scored: count the records, find the columns, mark out the shards."""

import math
import os
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from logprobe.core.errors import LogprobeError, Place, warn
from logprobe.corpus.manifest import Column, Input, Piece
from logprobe.corpus.options import ContextOptions
from logprobe.corpus.records import BadRecord, RecordMedia, RecordParser
from logprobe.corpus.schema import Types, field_types, merge_types, shape_of, storable_type
from logprobe.inputs.cells import CellNotes
from logprobe.io import limits
from logprobe.io.columns import field_at, find_field, is_filled, listed
from logprobe.io.formats.arrow import read_schema
from logprobe.io.names import is_local, suffix_of, without_query
from logprobe.io.options import ReadOptions
from logprobe.io.reader import place_of, read_records
from logprobe.io.record import Damage, Layout, Record
from logprobe.io.sources import Source, check_unchanged, sha256_of

_ZEROS = bytes(64)  # which no text has
_MOST_SHAPES, _FIRST_RECORDS, _MOST_GUESSES = 1000, 100, 20
_SHARDS_A_WORKER = 12  # at least, so that none waits long for the last to finish


@dataclass
class Survey:
    """What the first reading found in one file."""

    input: Input  # whose pieces are not yet given to shards. Only good records count toward their bytes.
    types: Types = field(default_factory=dict)
    notes: CellNotes = field(default_factory=CellNotes)
    n_bad: int = 0
    first_bad: Place | None = None
    first_reason: str = ""
    has_media: bool = False
    n_conversations: int = 0
    first_conversation: Place | None = None


def survey_file(source: Source, reading: ReadOptions, shard_bytes: float, options: ContextOptions) -> Survey:
    layout, records = read_records(source, reading)
    first_records = list(islice(records, _FIRST_RECORDS if "json" in layout.format else 0))
    text, *contexts = find_columns(source, layout, first_records, reading.named)
    parser = RecordParser(layout, text, contexts, reading, RecordMedia(source, layout, options))
    survey = Survey(Input(source, None, "", layout, text, [], contexts))
    columns = _ColumnTypes(source, layout)
    unfilled = dict(zip(reading.named[1:], contexts, strict=True))  # the contexts that no record has had so far
    starts: list[Piece] = []
    weights: list[int] = []
    row = n_bytes = n_zeroed = 0
    for record in chain(first_records, records):
        if isinstance(record.fault, Damage):
            raise record.fault.at(place_of(source, layout, record, row))
        if not weights or weights[-1] >= shard_bytes:
            starts.append(Piece(0, 0, row, record.offset, record.line or 0, 0, 0))
            weights.append(0)
        try:
            parsed = parser.parse(record)
        except BadRecord as reason:
            survey.n_bad += 1
            survey.first_bad = survey.first_bad or place_of(source, layout, record, row)
            survey.first_reason = survey.first_reason or str(reason)
            n_zeroed = record.size * (_ZEROS in record.raw)  # at the file's end, since a good record resets it
        else:
            n_zeroed = 0
            weights[-1] += parsed.weight
            columns.add(parsed.fields)
            survey.has_media |= bool(parsed.media)
            unfilled = {name: each for name, each in unfilled.items() if field_at(parsed.fields, each) is None}
            if parsed.conversation is not None:
                survey.n_conversations += 1
                survey.first_conversation = survey.first_conversation or place_of(source, layout, record, row)
            for doubt in record.doubts:
                if doubt.column == text[0] and doubt.effect == "missing":
                    survey.notes.add(doubt, [place_of(source, layout, record, row)])
        row += 1
        n_bytes += record.size

    if 2 * n_zeroed > n_bytes:
        wording = "Most of {file} is zero bytes, as a broken download leaves. Fetch it again."
        raise LogprobeError(wording, kind="damaged file", file=source.name)
    if unfilled and any(weights):
        wording = "No record of {file} has the field {name!r}. Check its name."
        name = next(iter(unfilled))
        raise LogprobeError(wording, kind="no column", option="context_column", file=source.name, name=name)
    stops = [*(piece.row for piece in starts[1:]), row]
    pieces = [
        piece._replace(n_records=stop - piece.row, n_bytes=weight)
        for piece, stop, weight in zip(starts, stops, weights, strict=False)
    ]
    survey.input = replace(survey.input, sha256=sha256_of(source), pieces=pieces)
    check_unchanged(source)
    survey.types = {reading.named[0] if (name,) == text else name: kind for name, kind in columns.types().items()}
    survey.types[reading.named[0]] = pa.string()
    return survey


def find_columns(source: Source, layout: Layout, first_records: list[Record], names: tuple[str, ...]) -> list[Column]:
    """Return the text's column and the contexts'. A table must have them, but in JSON each record answers alone."""
    keys = dict.fromkeys(key for record in first_records if isinstance(record.cells, dict) for key in record.cells)
    found = [layout.header] if layout.format == "text" else []
    for name in names[len(found) :]:
        try:
            found.append(find_field(layout.header or keys, name, source.name))
        except LogprobeError as error:
            if layout.header and found:
                raise
            if layout.header:
                wording = "{cause} Name the text column with column=."
                raise LogprobeError(wording, kind=error.kind, option="column", cause=error) from None
            found.append(tuple(name.split(".")))
    return found


class _ColumnTypes:
    """The types of one file's columns. Those of JSON and of a workbook show only in its records."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self._source = source
        self._are_declared = layout.format in ("csv", "text", "fasta", "wet") or layout.in_batches
        self._types = dict.fromkeys(layout.header, pa.string() if self._are_declared else pa.null())
        if layout.in_batches:
            self._types = {each.name: storable_type(each.type) for each in read_schema(source, layout)}
        self._blank = set(layout.unnamed)  # without a name, and so far without a value
        self._shapes: set[Hashable] = set()

    def add(self, fields: dict[str, Any]) -> None:
        if self._blank:
            self._blank = {name for name in self._blank if not is_filled(fields[name])}
        if not self._are_declared and (shape := shape_of(fields)) not in self._shapes:
            merge_types(self._types, field_types(shape))
            limits.check_columns(self._source.name, len(self._types))
            if len(self._shapes) < _MOST_SHAPES:
                self._shapes.add(shape)

    def types(self) -> Types:
        return {name: kind for name, kind in self._types.items() if name not in self._blank}


def common_schema(surveys: list[Survey]) -> pa.Schema:
    """Return the schema of the user's columns in all the files, and refuse a corpus with nothing to score."""
    if not any(piece.n_bytes for survey in surveys for piece in survey.input.pieces):
        if bad := next((survey for survey in surveys if survey.n_bad), None):
            wording = "No record can be scored. The first is {place}: {why}. Check column=, encoding= and max_bytes=."
            raise LogprobeError(wording, kind="no documents", place=bad.first_bad, why=bad.first_reason)
        wording = "There is no document in {file} or any other input. Give files that hold some."
        raise LogprobeError(wording, kind="no documents", file=surveys[0].input.source.name)
    types: Types = {}
    for survey in surveys:
        merge_types(types, survey.types)
        limits.check_columns(f"With {survey.input.source.name}, the corpus", len(types))
    n_cells = len(types) * sum(survey.input.n_records for survey in surveys)
    limits.check_empty_cells("the corpus", n_cells, sum(len(each.types) * each.input.n_records for each in surveys))
    return pa.schema({name: storable_type(kind) for name, kind in types.items()})


def check_losses(surveys: list[Survey], why_no_chat: LogprobeError | None = None) -> None:
    """Refuse the files of which most records would be set aside, as conversations are if there is a reason."""
    lost = [
        each for each in surveys if 2 * (each.n_bad + each.n_conversations * bool(why_no_chat)) > each.input.n_records
    ]
    if not lost:
        return
    first = lost[0]
    others = f" So it is with {listed([each.input.source.name for each in lost[1:]])}." if lost[1:] else ""
    details: dict[str, Any] = {"n_records": first.input.n_records, "others": others}
    if 2 * first.n_bad > first.input.n_records:
        raise LogprobeError(
            "{count:,} of the {n_records:record} of {place.source} can't be scored. The first is {place}: {why}."
            "{others} Check column=, encoding= and max_bytes=, or leave such files out.",
            kind="file mostly lost",
            place=first.first_bad,
            count=first.n_bad,
            why=first.first_reason,
            **details,
        )
    raise LogprobeError(
        "{place.source} has {count:conversation} in {n_records:record}, from {place} on.{others} {cause}",
        kind="no chat",
        place=first.first_conversation,
        count=first.n_conversations,
        cause=why_no_chat,
        **details,
    )


def warn_of_guesses(surveys: list[Survey]) -> None:
    """Give the notes of the surveys, which may have run in other processes where nobody would see them."""
    guesses = [note for survey in surveys for note in survey.input.layout.notes]
    for note in guesses[:_MOST_GUESSES]:
        warn(note)
    if (n_more := len(guesses) - _MOST_GUESSES) > 0:
        warn("{count:,} more such notes on other files are not shown.", kind="more notes", count=n_more)
    cell_notes = CellNotes()
    for survey in surveys:
        cell_notes.merge(survey.notes)
    for cell_note in cell_notes.notes():
        warn(cell_note)


def default_shard_bytes(sources: list[Source], n_workers: int) -> int:
    """Let the size and the number of shards grow alike: a small corpus can be shared out, and a large one listed."""
    total = 0
    for source in sources:
        is_compressed = not without_query(source.url).lower().endswith(suffix_of(source.url))
        total += source.size * (3 if is_compressed else 1)
    size = min(max(48 * math.isqrt(total), 32_000), 64_000_000)
    return size if n_workers < 2 else min(size, max(total // (_SHARDS_A_WORKER * n_workers), 4_000))


def assign_shards(surveys: list[Survey], shard_bytes: int, folder: Path) -> list[Input]:
    """Number the records through the corpus, and put small pieces together. Every shard gets a good record."""
    inputs = []
    shard = size = text_id = 0
    folder = folder.resolve()
    for survey in surveys:
        pieces = []
        for piece in survey.input.pieces:
            if size and piece.n_bytes and size + piece.n_bytes > shard_bytes:
                shard += 1
                size = 0
            pieces.append(piece._replace(shard=shard, text_id=text_id))
            size += piece.n_bytes
            text_id += piece.n_records
        url = survey.input.source.url
        relative = os.path.relpath(url, folder) if is_local(url) and Path(url).drive == folder.drive else None
        inputs.append(replace(survey.input, relative=relative, pieces=pieces))
    return inputs
