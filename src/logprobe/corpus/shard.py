"""One shard's work: read its pieces, score them a batch at a time, and put the files in place."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.core.errors import LogprobeError
from logprobe.corpus.changes import changed_model
from logprobe.corpus.documents import BadRecord, Document, document_of
from logprobe.corpus.folder import Counts, footer, set_aside_path, shard_path, tokens_path
from logprobe.corpus.manifest import Input, Manifest, Piece, manifest_path
from logprobe.corpus.schema import array_of, converted
from logprobe.corpus.scorer import Recipe, Scorer, scorer_for
from logprobe.io.columns import field_at
from logprobe.io.formats.arrow import take_rows
from logprobe.io.record import Record
from logprobe.io.sources import check_unchanged
from logprobe.io.writing.atomic import replacing_file
from logprobe.results.scores import has_gaps
from logprobe.scoring.job import Job, Tables, ahead, cut_contexts

_BYTES_A_BATCH_TOKEN = 62.5  # so that a batch of documents is some 15 passes of the model
_LOSS_SAMPLE = 2000  # characters of each batch
_EXCERPT_BYTES = 300

Advance = Callable[[Counts, int], None]  # told the counts and the bytes of each batch


@dataclass(frozen=True)
class Shard:
    number: int
    pieces: list[tuple[Input, Piece]]  # an input without its other pieces

    @property
    def n_records(self) -> int:
        return sum(piece.n_records for _, piece in self.pieces)

    @property
    def n_bytes(self) -> int:
        return sum(piece.n_bytes for _, piece in self.pieces)


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: Manifest  # without its inputs, of which each shard brings its own
    recipe: Recipe
    report: Advance | None = None


class _Entry(NamedTuple):
    input: Input
    row: int
    text_id: int
    record: Record
    document: Document


_SetAside = Callable[[Input, int, int, Record, str], None]  # told a record's input, row and text_id, and the reason


def score_shard(run: Run, shard: Shard) -> Counts:
    """It gives the same files whoever runs it and however often. The shard itself appears last."""
    with scorer_for(run.recipe) as scorer, ExitStack() as outer:
        _check_worker(run, scorer)
        scores = _Output(outer, shard_path(run.folder, shard.number))
        scores.open()
        with ExitStack() as files, ExitStack() as inner:  # the reading thread ends before its file does
            tokens = _Output(files, tokens_path(run.folder, shard.number))
            aside = _Output(files, set_aside_path(run.folder, shard.number))
            counts = Counts()
            note = partial(_set_aside, aside)
            prepared = (each for batch in _batches(run, shard, scorer, note) for each in _jobs(batch, scorer, note))
            for batch, ready in inner.enter_context(closing(ahead(prepared))):
                scored = scorer.tables(ready, run.manifest.settings["tokens"])
                scores.write_table(_document_table(run.manifest, batch, scored["texts"]))
                if run.manifest.settings["tokens"]:
                    tokens.write_table(_token_table(batch, scored["tokens"]))
                counts += (added := _counts(scored, ready))
                if run.report is not None:
                    run.report(added, sum(each.document.weight for each in batch))
        counts += Counts(n_set_aside=aside.n_lines)
        if counts.n_documents + counts.n_set_aside != shard.n_records:
            raise LogprobeError(f"{shard.pieces[0][0].source.name} has lost records since it was counted. Put it back.")
        scores.writer.add_key_value_metadata(footer(run.manifest.id, shard.number, counts))
    return counts


def scored_again(run: Run, shard: Shard, scorer: Scorer, text_ids: set[int]) -> Iterator[pa.Table]:
    """Yield the rows that these documents of the shard would get now. Nothing is written."""
    stop = max(text_ids, default=-1) + 1
    pieces = [
        (each, piece._replace(n_records=min(piece.n_records, stop - piece.text_id)))
        for each, piece in shard.pieces
        if piece.text_id < stop
    ]
    for batch in _batches(run, replace(shard, pieces=pieces), scorer, lambda *record: None):
        for entries, job in _jobs([each for each in batch if each.text_id in text_ids], scorer, lambda *record: None):
            yield _document_table(run.manifest, entries, scorer.tables(job, False)["texts"])


class _Output:
    """A file that is begun at its first write, and takes its place when the stack ends well."""

    def __init__(self, stack: ExitStack, path: Path) -> None:
        self._stack = stack
        self._path = path
        self.n_lines = 0
        self._file: Any = None
        self.writer: Any = None

    def open(self) -> Any:
        if self._file is None:
            self._path.parent.mkdir(exist_ok=True)
            self._file = self._stack.enter_context(self._stack.enter_context(replacing_file(self._path)).open("wb"))
        return self._file

    def write_table(self, table: pa.Table) -> None:
        if self.writer is None:
            writer = pq.ParquetWriter(self.open(), table.schema, compression="zstd", write_page_checksum=True)
            self.writer = self._stack.enter_context(writer)
        self.writer.write_table(table)

    def write_line(self, value: Any) -> None:
        self.open().write(f"{json.dumps(value)}\n".encode())
        self.n_lines += 1


def _check_worker(run: Run, scorer: Scorer) -> None:
    if not manifest_path(run.folder).exists():
        raise LogprobeError(f"A worker doesn't see {run.folder}. Choose a folder that all workers share.")
    if changes := changed_model(run.manifest.model, scorer.description["model"]):
        raise LogprobeError(f"A worker has another model: {changes[0]}. Give every worker the same files.")


def _batches(run: Run, shard: Shard, scorer: Scorer, set_aside: _SetAside) -> Iterator[list[_Entry]]:
    most = _BYTES_A_BATCH_TOKEN * scorer.backend.abilities.batch_tokens
    batch: list[_Entry] = []
    size = 0
    for each, piece in shard.pieces:
        for i, record in enumerate(scorer.records(each, run.manifest.reading, piece)):
            row = piece.row + i
            text_id = piece.text_id + i
            try:
                document = _document(record, each, run.manifest)
            except BadRecord as reason:
                set_aside(each, row, text_id, record, str(reason))
                continue
            batch.append(_Entry(each, row, text_id, record, document))
            size += document.weight
            if size >= most:
                check_unchanged(each.source)
                yield batch
                batch = []
                size = 0
        check_unchanged(each.source)
    if batch:
        yield batch


def _set_aside(aside: _Output, origin: Input, row: int, text_id: int, record: Record, reason: str) -> None:
    place = {"file": origin.source.name, "row": row, "text_id": text_id, "line": record.line}
    excerpt = record.raw[:_EXCERPT_BYTES].decode(errors="backslashreplace")
    aside.write_line(place | {"reason": reason, "excerpt": excerpt})


def _jobs(batch: list[_Entry], scorer: Scorer, set_aside: _SetAside) -> Iterator[tuple[list[_Entry], Job]]:
    """One for each run of texts or of conversations. A document that the model can't take is set aside."""
    for _, run in groupby(batch, lambda entry: entry.document.conversation is None):
        entries = list(run)
        try:
            job = _job(entries, scorer)
        except LogprobeError:
            entries = [each for each in entries if _is_accepted(each, scorer, set_aside)]
            job = _job(entries, scorer)
        yield entries, job


def _job(entries: list[_Entry], scorer: Scorer) -> Job:
    return scorer.prepare_documents([each.document for each in entries])


def _is_accepted(entry: _Entry, scorer: Scorer, set_aside: _SetAside) -> bool:
    try:
        _job([entry], scorer)
    except LogprobeError as error:
        reason = str(error).replace("conversation 0", "it").removesuffix(" Correct it.").rstrip(".")
        if entry.document.conversation is not None and scorer.description["why_no_chat"]:
            reason = f"it is a conversation. {reason}"
        set_aside(entry.input, entry.row, entry.text_id, entry.record, reason)
        return False
    return True


def _document(record: Record, each: Input, manifest: Manifest) -> Document:
    document = document_of(record, each.layout, each.field, each.contexts, manifest.reading, manifest.version > 1)
    if manifest.version == 2 and each.layout.has_cells and document.contexts:  # it trimmed the cells that it joined
        document = document._replace(text=document.text.strip(), contexts=tuple(map(str.strip, document.contexts)))
    # Version 1 set such a record aside, so its schema may have no place for the other fields.
    if manifest.version == 1 and not isinstance(field_at(document.fields, each.field), str | bytes):
        raise BadRecord(f"the field {manifest.column!r} is not a string")
    return document


def _origin(entry: _Entry) -> tuple[str, int | None]:
    """Documents go together if they are of one file and, in Parquet, of one batch."""
    return entry.input.source.url, id(entry.record.cells[0]) if entry.input.layout.in_batches else None


def _document_table(manifest: Manifest, batch: list[_Entry], texts: pd.DataFrame) -> pa.Table:
    parts = [_user_table(manifest, list(own)) for _, own in groupby(batch, _origin)]
    users = pa.concat_tables(parts or [manifest.schema.empty_table()])
    ours = {
        "file": pa.array([each.input.source.name for each in batch], pa.string()),
        "row": pa.array([each.row for each in batch], pa.int64()),
        "text_id": pa.array([each.text_id for each in batch], pa.int64()),
        "line": pa.array([each.record.line for each in batch], pa.int64()),
        **{name: _plain(column) for name, column in texts.drop(columns=["text_id", "text"]).items()},
    }
    columns = [(stored, ours[name]) for name, stored in manifest.columns.items()]
    return pa.table(dict([*columns[:2], *zip(users.column_names, users.columns, strict=True), *columns[2:]]))


def _user_table(manifest: Manifest, entries: list[_Entry]) -> pa.Table:
    origin = entries[0].input
    rows = None
    if origin.layout.in_batches:
        rows = take_rows(entries[0].record.cells[0], [each.record.cells[1] for each in entries])

    def column(name: str, kind: pa.DataType) -> Any:
        if name == manifest.column:
            return pa.array([each.document.text for each in entries], kind)
        if (name,) == origin.field:  # another file has a column of this spelling beside the text's
            return pa.nulls(len(entries), kind)
        if rows is not None and name in rows.column_names:
            return converted(rows[name], kind)
        return array_of([each.document.fields.get(name) for each in entries], kind)

    return pa.table([column(field.name, field.type) for field in manifest.schema], schema=manifest.schema)


def _token_table(batch: list[_Entry], tokens: pd.DataFrame) -> pa.Table:
    text_id = np.array([each.text_id for each in batch], np.int64)[tokens.text_id.to_numpy()]
    return pa.table({name: _plain(column) for name, column in tokens.assign(text_id=text_id).items()})


def _plain(column: Any) -> pa.Array:
    array = pa.array(column, from_pandas=True)
    return array.cast(pa.string()) if pa.types.is_large_string(array.type) else array


def _counts(scored: Tables, job: Job) -> Counts:
    tokenized = job.tokenized
    texts = scored["texts"]
    figures = {name: int(texts[name].sum()) for name in ("n_tokens", "n_scored", "n_unknown")}
    figures |= {"n_marked": tokenized.n_marked, "n_left_out": tokenized.n_left_out}
    figures["n_cut"] = len(cut_contexts(job.objective, job.encoded)) + tokenized.n_cut
    figures["n_gaps"] = int(has_gaps(texts, scored["tokens"]).sum()) if job.backend.abilities.has_floor else 0
    share_lost = job.backend.vocabulary.share_lost(job.passages.texts, _LOSS_SAMPLE)
    figures["n_lost"] = round(share_lost * texts.n_bytes.sum())
    return Counts(n_documents=len(texts), logprob=float(texts.logprob.sum()), **figures)
