"""One reading of every file before any is scored. It counts the records, finds the columns and marks out the shards."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from logprobe.core.errors import LogprobeError, warn
from logprobe.core.wording import plural
from logprobe.corpus.documents import BadRecord, Field, document_of, doubts_about, field_in
from logprobe.corpus.manifest import Input, Piece, relative_path
from logprobe.corpus.schema import Types, merge_into, shape_of, storable, types_in
from logprobe.inputs.cells import CellNotes
from logprobe.io import limits
from logprobe.io.columns import field_at, is_filled, listed
from logprobe.io.formats.arrow import read_schema as stored_schema
from logprobe.io.names import suffix_of, without_query
from logprobe.io.options import ReadOptions
from logprobe.io.reader import place_of, read_records
from logprobe.io.record import Damage, Layout
from logprobe.io.sources import Source, check_unchanged, sha256_of

_WIPED = bytes(64)  # a run of zeros, which no text has
_MOST_SHAPES, _FIRST_RECORDS, _MOST_GUESSES = 1000, 100, 20
_FILES_A_TASK, _BYTES_A_TASK = 500, 16_000_000
_SHARDS_A_WORKER = 12  # at least, so that none waits long for the last to finish


@dataclass(frozen=True)
class Survey:
    source: Source
    sha256: str
    layout: Layout
    field: Field
    contexts: list[Field]
    types: Types
    pieces: list[Piece]  # not yet given to shards. Only good records count toward their bytes.
    first_fault: str | None
    notes: CellNotes
    n_bad: int
    n_conversations: int
    first_conversation: str | None  # its place

    @property
    def n_records(self) -> int:
        return sum(piece.n_records for piece in self.pieces)


def usual_shard_bytes(sources: list[Source], n_workers: int) -> int:
    """The size and the number of shards grow alike: a small corpus can be shared out, and a large one listed."""
    total = 0
    for source in sources:
        is_packed = not without_query(source.url).lower().endswith(suffix_of(source.url))
        total += source.size * (3 if is_packed else 1)
    size = min(max(48 * math.isqrt(total), 32_000), 64_000_000)
    return size if n_workers < 2 else min(size, max(total // (_SHARDS_A_WORKER * n_workers), 4_000))


def in_groups(sources: list[Source]) -> Iterator[list[Source]]:
    """Small files together, so that each task is worth its overhead."""
    group: list[Source] = []
    size = 0
    for source in sources:
        if group and (len(group) == _FILES_A_TASK or size + source.size > _BYTES_A_TASK):
            yield group
            group = []
            size = 0
        group.append(source)
        size += source.size
    if group:
        yield group


def schema_of(surveys: list[Survey]) -> pa.Schema:
    if not any(piece.n_bytes for survey in surveys for piece in survey.pieces):
        raise LogprobeError(_why_nothing(surveys))
    types: Types = {}
    for survey in surveys:
        merge_into(types, survey.types)
        limits.check_columns(f"With {survey.source.name}, the corpus", len(types))
    return pa.schema({name: storable(kind) for name, kind in types.items()})


def check_losses(surveys: list[Survey], why_no_chat: str | None = None) -> None:
    """Refuse the files of which most records would be set aside, as conversations are if there is a reason."""
    lost = [each for each in surveys if 2 * (each.n_bad + each.n_conversations * bool(why_no_chat)) > each.n_records]
    if not lost:
        return
    first = lost[0]
    others = f" So it is with {listed([each.source.name for each in lost[1:]])}." if lost[1:] else ""
    if 2 * first.n_bad > first.n_records:
        raise LogprobeError(
            f"{first.n_bad:,} of the {plural(first.n_records, 'record')} of {first.source.name} can't be scored. The "
            f"first is {first.first_fault}.{others} Check column=, encoding= and max_bytes=, or leave such files out."
        )
    raise LogprobeError(
        f"{first.source.name} has {plural(first.n_conversations, 'conversation')} in "
        f"{plural(first.n_records, 'record')}, from {first.first_conversation} on.{others} {why_no_chat}"
    )


def share_out(surveys: list[Survey], shard_bytes: int, folder: Path) -> list[Input]:
    """Number the records through the corpus, and put small pieces together. Every shard gets a good record."""
    inputs = []
    shard = size = text_id = 0
    for survey in surveys:
        pieces = []
        for piece in survey.pieces:
            if size and piece.n_bytes and size + piece.n_bytes > shard_bytes:
                shard += 1
                size = 0
            pieces.append(piece._replace(shard=shard, text_id=text_id))
            size += piece.n_bytes
            text_id += piece.n_records
        relative = relative_path(survey.source.url, folder)
        inputs.append(
            Input(survey.source, relative, survey.sha256, survey.layout, survey.field, pieces, survey.contexts)
        )
    return inputs


def survey(source: Source, reading: ReadOptions, shard_bytes: int) -> Survey:
    column = reading.named[0]
    layout, records = read_records(source, reading)
    first_records = list(islice(records, _FIRST_RECORDS if "json" in layout.format else 0))
    field: Field = layout.header
    if layout.format != "text":
        field = field_in(layout, first_records, column, source.name, "Name the text column with column=.")
    contexts = [field_in(layout, first_records, name, source.name) for name in reading.named[1:]]
    unfilled = set(range(len(contexts)))
    columns = _Columns(source, layout)
    notes = CellNotes()
    first_fault = first_conversation = None
    starts: list[Piece] = []
    weights: list[int] = []
    n_rows = n_bad = n_conversations = n_bytes = n_wiped = 0
    for record in chain(first_records, records):
        if isinstance(record.fault, Damage):
            raise record.fault.at(place_of(source, layout, record, n_rows))
        if not weights or weights[-1] >= shard_bytes:
            starts.append(Piece(0, 0, n_rows, record.offset, record.line or 0, 0, 0))
            weights.append(0)
        try:
            document = document_of(record, layout, field, contexts, reading)
        except BadRecord as reason:
            n_bad += 1
            n_wiped = record.size * (_WIPED in record.raw)  # at the file's end, since a good record resets it
            first_fault = first_fault or f"{place_of(source, layout, record, n_rows)}: {reason}"
        else:
            n_wiped = 0
            weights[-1] += document.weight
            if document.conversation is not None:
                n_conversations += 1
                first_conversation = first_conversation or str(place_of(source, layout, record, n_rows))
            columns.add(document.fields)
            unfilled = {i for i in unfilled if field_at(document.fields, contexts[i]) is None}
            for doubt in doubts_about(record, field):
                notes.add(doubt, [place_of(source, layout, record, n_rows)])
        n_rows += 1
        n_bytes += record.size

    if 2 * n_wiped > n_bytes:
        raise LogprobeError(f"Most of {source.name} is zero bytes, as a broken download leaves. Fetch it again.")
    stops = [*(piece.row for piece in starts[1:]), n_rows]
    pieces = [
        piece._replace(n_records=stop - piece.row, n_bytes=weight)
        for piece, stop, weight in zip(starts, stops, weights, strict=False)
    ]
    types = {column if (name,) == field else name: kind for name, kind in columns.types().items()}
    types[column] = pa.string()
    if unfilled and any(weights):
        raise LogprobeError(
            f"No record of {source.name} has the field {reading.named[1 + min(unfilled)]!r}. Check its name."
        )
    sha256 = sha256_of(source)
    check_unchanged(source)
    counts = (n_bad, n_conversations, first_conversation)
    return Survey(source, sha256, layout, field, contexts, types, pieces, first_fault, notes, *counts)


def warn_of_guesses(surveys: list[Survey]) -> None:
    """Surveys may have run in other processes, where nobody would see a note."""
    guesses = [note for survey in surveys for note in survey.layout.notes]
    if len(guesses) > _MOST_GUESSES:
        guesses[_MOST_GUESSES:] = [f"{len(guesses) - _MOST_GUESSES:,} more such notes on other files are not shown."]
    notes = CellNotes()
    for survey in surveys:
        notes.merge(survey.notes)
    for sentence in [*guesses, *notes.sentences()]:
        warn(sentence)


class _Columns:
    """The types of one file's columns. Those of JSON and of a workbook show only in its records."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self._source = source
        self._are_declared = layout.format in ("csv", "text", "fasta", "wet") or layout.in_batches
        self._types = dict.fromkeys(layout.header, pa.string() if self._are_declared else pa.null())
        if layout.in_batches:
            self._types = {field.name: storable(field.type) for field in stored_schema(source, layout)}
        self._blank = set(layout.unnamed)  # without a name, and so far without a value
        self._shapes: set[Hashable] = set()

    def add(self, fields: dict[str, Any]) -> None:
        if self._blank:
            self._blank = {name for name in self._blank if not is_filled(fields[name])}
        if not self._are_declared and (shape := shape_of(fields)) not in self._shapes:
            merge_into(self._types, types_in(shape))
            limits.check_columns(self._source.name, len(self._types))
            if len(self._shapes) < _MOST_SHAPES:
                self._shapes.add(shape)

    def types(self) -> Types:
        return {name: kind for name, kind in self._types.items() if name not in self._blank}


def _why_nothing(surveys: list[Survey]) -> str:
    fault = next((survey.first_fault for survey in surveys if survey.first_fault), None)
    if fault is None:
        return f"There is no document in {surveys[0].source.name} or any other input. Give files that hold some."
    return f"No record can be scored. The first is {fault}. Check column=, encoding= and max_bytes=."
