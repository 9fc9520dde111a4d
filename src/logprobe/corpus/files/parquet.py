"""The rows of Parquet files."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from logprobe.corpus.files.record import Record, too_long
from logprobe.corpus.files.sources import Source, opened
from logprobe.errors import LogprobeError, first_line
from logprobe.files.columns import find_column

UNREADABLE = (pa.ArrowException, OSError)

_BATCH_ROWS = 256


def parquet_file(file: BinaryIO) -> Any:
    """It is read a page at a time, however large its row groups are."""
    return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def schema_of(source: Source) -> pa.Schema:
    try:
        with opened(source) as file:
            return parquet_file(file).schema_arrow
    except UNREADABLE:
        return pa.schema([])


def text_column(schema: pa.Schema, column: str, name: str) -> str:
    if not schema.names:
        return column
    if len(set(schema.names)) < len(schema.names):
        raise LogprobeError(f"The columns of {name} need one distinct name each. Rename them.")
    found = find_column(schema.names, column, name)
    kind = schema.field(found).type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if str(kind).removeprefix("large_").removesuffix("_view") not in ("string", "binary", "null"):
        raise LogprobeError(f"The column {found!r} of {name} holds {kind}, not text. Name another with --column.")
    return found


def rows_of(file: BinaryIO, column: str, offset: int, limit: int) -> Iterator[Record]:
    """The rows from number `offset` on. Damage costs the rest of its row group."""
    try:
        parquet = parquet_file(file)
    except UNREADABLE as error:
        yield Record(0, None, 0, b"", f"the Parquet file is cut off or damaged ({first_line(error)})")
        return
    end = 0
    for group in range(parquet.num_row_groups):
        at, end = end, end + parquet.metadata.row_group(group).num_rows
        if end <= offset:
            continue
        fault = "the row group has fewer rows than it claims"
        try:
            for batch in parquet.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                if at + len(batch) > offset:
                    yield from _rows(batch, column, at, max(0, offset - at), limit)
                at += len(batch)
        except UNREADABLE as error:
            fault = f"the row group is damaged ({first_line(error)})"
        yield from (Record(row, None, 0, b"", fault) for row in range(max(at, offset), end))


def rows_at(batch: pa.RecordBatch, places: list[int]) -> pa.RecordBatch:
    try:
        return batch.take(places)
    except pa.ArrowNotImplementedError:  # for view types
        return pa.concat_batches([batch.slice(place, 1) for place in places])


def _rows(batch: pa.RecordBatch, column: str, first: int, skip: int, limit: int) -> Iterator[Record]:
    texts, sound = pc.cast(batch[column], pa.large_binary()).to_pylist(), _is_sound(batch)
    for i in range(skip, len(batch)):
        raw = texts[i] or b""
        fault = f"the field {column!r} is null" if texts[i] is None else too_long(len(raw), limit)
        if not (fault or sound or _is_sound(rows_at(batch, [i]))):
            fault = "not valid UTF-8"
        yield Record(first + i, None, len(raw), raw, fault, (batch, i))


def _is_sound(batch: pa.RecordBatch) -> bool:
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
