"""One reading of every file before any is scored. It counts the records, finds the columns and marks out the shards."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from logprobe.corpus.files import parquet
from logprobe.corpus.files.columns import Types, merged, shape_of, storable, types_in
from logprobe.corpus.files.fields import BadRecord, fields_of
from logprobe.corpus.files.reader import layout_of, records_of
from logprobe.corpus.files.record import Layout, Reading, Record
from logprobe.corpus.files.sources import Source, check_unchanged, path_in, sha256_of, suffix_of
from logprobe.corpus.manifest import Input, Piece, relative_path
from logprobe.errors import LogprobeError

_MOST_COLUMNS, _MOST_SHAPES = 1000, 1000
_FILES_A_TASK, _BYTES_A_TASK = 500, 16_000_000
_SHARDS_A_WORKER = 12  # at least, so that none waits long for the last to finish


@dataclass(frozen=True)
class Survey:
    source: Source
    sha256: str
    layout: Layout
    types: Types
    pieces: list[Piece]  # not yet given to shards. Only good records count toward their bytes.
    first_fault: str | None


def usual_shard_bytes(sources: list[Source], n_workers: int) -> int:
    """The size and the number of shards grow alike: a small corpus can be shared out, and a large one listed."""
    total = sum(s.size * (1 if path_in(s.url).lower().endswith(suffix_of(s.url)) else 3) for s in sources)
    size = min(max(48 * math.isqrt(total), 32_000), 64_000_000)
    return size if n_workers < 2 else min(size, max(total // (_SHARDS_A_WORKER * n_workers), 4_000))


def in_groups(sources: list[Source]) -> Iterator[list[Source]]:
    """Small files together, so that each task is worth its overhead."""
    group: list[Source] = []
    size = 0
    for source in sources:
        if group and (len(group) == _FILES_A_TASK or size + source.size > _BYTES_A_TASK):
            yield group
            group, size = [], 0
        group.append(source)
        size += source.size
    if group:
        yield group


def schema_of(surveys: list[Survey]) -> pa.Schema:
    if not any(piece.n_bytes for survey in surveys for piece in survey.pieces):
        raise LogprobeError(_why_nothing(surveys))
    types: Types = {}
    for survey in surveys:
        types = _checked(merged(types, survey.types), survey.source)
    return pa.schema({name: storable(kind) for name, kind in types.items()})


def share_out(surveys: list[Survey], shard_bytes: int, folder: Path) -> list[Input]:
    """Number the records through the corpus, and put small pieces together. Every shard gets a good record."""
    inputs, shard, size, text_id = [], 0, 0, 0
    for survey in surveys:
        pieces = []
        for piece in survey.pieces:
            if size and piece.n_bytes and size + piece.n_bytes > shard_bytes:
                shard, size = shard + 1, 0
            pieces.append(piece._replace(shard=shard, text_id=text_id))
            size, text_id = size + piece.n_bytes, text_id + piece.n_records
        relative = relative_path(survey.source.url, folder)
        inputs.append(Input(survey.source, relative, survey.sha256, survey.layout, pieces))
    return inputs


def place_of(name: str, row: int, line: int | None) -> str:
    return f"{name}, row {row:,}" if line is None else f"{name}, line {line:,}"


def survey(source: Source, reading: Reading, shard_bytes: int) -> Survey:
    layout = layout_of(source, reading)
    types, seen, first_fault = _declared_types(source, layout), set[Hashable](), None
    pieces: list[Piece] = []
    first: Record | None = None
    first_row = n_rows = n_bytes = 0

    def close_piece() -> None:
        if first is not None:
            pieces.append(Piece(0, 0, first_row, first.offset, first.line or 0, n_rows - first_row, n_bytes))

    for record in records_of(source, layout, reading):
        if first is None or n_bytes >= shard_bytes:
            close_piece()
            first, first_row, n_bytes = record, n_rows, 0
        try:
            fields = fields_of(record, layout, reading)
        except BadRecord as fault:
            first_fault = first_fault or f"{place_of(source.name, n_rows, record.line)}: {fault}"
        else:
            n_bytes += record.weight
            if layout.format == "jsonl" and (shape := shape_of(fields)) not in seen:
                types = _checked(merged(types, types_in(shape)), source)
                if len(seen) < _MOST_SHAPES:
                    seen.add(shape)
        n_rows += 1
    close_piece()
    types = {reading.column if name == layout.column else name: kind for name, kind in types.items()}
    sha256 = sha256_of(source)
    check_unchanged(source)
    return Survey(source, sha256, layout, types | {reading.column: pa.string()}, pieces, first_fault)


def _declared_types(source: Source, layout: Layout) -> Types:
    if layout.format != "parquet":
        return dict.fromkeys(layout.header, pa.string())
    return {field.name: storable(field.type) for field in parquet.schema_of(source)}


def _checked(types: Types, source: Source) -> Types:
    if len(types) > _MOST_COLUMNS:
        raise LogprobeError(
            f"With {source.name} the corpus has over {_MOST_COLUMNS:,} different fields. "
            "Put those that vary inside one object."
        )
    return types


def _why_nothing(surveys: list[Survey]) -> str:
    survey = next((survey for survey in surveys if survey.first_fault), None)
    if survey is None:
        return f"There is no document in {surveys[0].source.name} or any other input. Give files that hold some."
    fix = "Check --column, --encoding and --max-bytes."
    if survey.layout.format == "jsonl" and "JSON" in (survey.first_fault or ""):
        fix = "A corpus in JSON has an object on each line, which jq -c '.[]' makes of an array."
    return f"No record can be scored. The first is {survey.first_fault}. {fix}"
