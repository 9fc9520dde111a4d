"""Parquet, Feather, and the streams that a Hugging Face data set is saved as.

Their rows come in Arrow's batches, and a record's cells are a batch and a row in it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.core.errors import first_line
from logprobe.io import limits
from logprobe.io.columns import columns_not_distinct
from logprobe.io.options import ReadOptions
from logprobe.io.record import CHECK_THE_FILE, Damage, Fault, Layout, Record, Records
from logprobe.io.sources import Source, open_source
from logprobe.io.streams import unpack_whole

Batches = Iterator[tuple[int, pa.RecordBatch | Fault]]  # runs of good rows, and faults, after their first row's number

FILE_MARK = b"ARROW1\0\0"
STREAM_MARK = b"\xff\xff\xff\xff"
_UNREADABLE = (pa.ArrowException, OSError)
_MOST_ROWS = 512
_BATCH_BYTES = 1_000_000


def find_arrow_layout(source: Source, layout: Layout) -> Layout:
    """Give the layout its header. A file that can't be opened has none, and its one record has the fault."""
    names = read_schema(source, layout).names
    limits.check_columns(source.name, len(names))
    if len(set(names)) < len(names):
        raise columns_not_distinct(source.name)
    return replace(layout, line=0, header=tuple(names))


@contextmanager
def open_arrow(source: Source, layout: Layout) -> Iterator[Any]:
    """Yield a ParquetFile that reads a page at a time, or the reader of a Feather file or of a stream."""
    with open_source(unpack_whole(source)) as file:
        if layout.format == "parquet":
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        else:
            open_reader = pa.ipc.open_file if file.read(len(FILE_MARK)) == FILE_MARK else pa.ipc.open_stream
            file.seek(0)
            yield open_reader(file, options=pa.ipc.IpcReadOptions(use_threads=False))


def read_schema(source: Source, layout: Layout) -> pa.Schema:
    """Return the file's schema, which is empty if the file can't be opened."""
    try:
        with open_arrow(source, layout) as file:
            return file.schema_arrow if layout.format == "parquet" else file.schema
    except _UNREADABLE:
        return pa.schema([])


def read_arrow_rows(source: Source, layout: Layout, options: ReadOptions) -> Records:
    for first, batch in read_batches(source, layout):
        if isinstance(batch, Fault):
            yield Record(first, None, 0, b"", batch)
            continue
        for i in range(len(batch)):
            yield Record(first + i, None, 0, b"", None, (batch, i))


def read_batches(source: Source, layout: Layout) -> Batches:
    """Yield the rows from the layout's offset on, in batches. Damage costs the rest of a row group, or of a file."""
    start = 0
    try:
        with open_arrow(source, layout) as file:
            if layout.format == "parquet":
                for group in range(file.num_row_groups):
                    rows = range(start, start + file.metadata.row_group(group).num_rows)
                    if rows.stop > layout.offset:
                        yield from _read_row_group(file, group, rows, layout.offset)
                    start = rows.stop
                return
            has_index = isinstance(file, pa.ipc.RecordBatchFileReader)
            for stored in map(file.get_batch, range(file.num_record_batches)) if has_index else file:
                if start + len(stored) > layout.offset:
                    yield from _slice_batch(stored, start, max(0, layout.offset - start))
                start += len(stored)
    except MemoryError:  # Arrow's is one of its own errors too
        raise
    except _UNREADABLE as error:
        reason = f"the {layout.format.title()} file is cut off or damaged ({first_line(error)})"
        yield start, Damage(reason, CHECK_THE_FILE)


def check_parquet_size(source: Source) -> None:
    """Refuse a file that says it is too large. Repeated values take far more room, and are counted as they come."""
    with open_arrow(source, Layout("parquet")) as file:
        metadata = file.metadata
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        n_values = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
    n_bytes = max(sum(group.total_byte_size for group in groups), n_values)
    limits.check_unpacked(source.name, n_bytes, metadata.num_rows)


def take_rows(batch: pa.RecordBatch, rows: list[int]) -> pa.RecordBatch:
    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:  # for view types
        return pa.concat_batches([batch.slice(row, 1) for row in rows])


def _read_row_group(file: Any, group: int, rows: range, offset: int) -> Batches:
    at = rows.start
    reason = "the row group has fewer rows than it claims"
    try:
        stored_bytes = file.metadata.row_group(group).total_byte_size // max(1, len(rows))
        first_bytes = sum(batch.nbytes for batch in islice(file.iter_batches(1, [group]), 1))
        for batch in file.iter_batches(_batch_size(max(stored_bytes, first_bytes)), [group], use_threads=False):
            if (skip := max(0, offset - at)) < len(batch):
                yield from _isolate_bad_rows(batch.slice(skip), at + skip)
            at += len(batch)
    except MemoryError:
        raise
    except _UNREADABLE as error:
        reason = f"the row group is damaged ({first_line(error)})"
    for row in range(max(at, offset), rows.stop):
        yield row, Damage(reason, CHECK_THE_FILE)


def _slice_batch(stored: pa.RecordBatch, start: int, skip: int) -> Batches:
    """Yield a stored batch in slices. Arrow trusts a file's offsets, so they are checked before any is followed."""
    problem = _validate(stored)
    if problem and "UTF8" not in str(problem):
        raise problem
    size = _batch_size(stored.get_total_buffer_size() // max(1, len(stored)))
    for first in range(skip, len(stored), size):
        batch = stored.slice(first, size)
        yield from _isolate_bad_rows(batch, start + first) if problem else [(start + first, batch)]


def _batch_size(row_bytes: int) -> int:
    return min(max(_BATCH_BYTES // max(row_bytes, 1), 1), _MOST_ROWS)


def _isolate_bad_rows(batch: pa.RecordBatch, first: int) -> Batches:
    if not _validate(batch):
        yield first, batch
        return
    for i in range(len(batch)):
        row = take_rows(batch, [i])
        yield first + i, Fault("not valid UTF-8", "Write the file again.") if _validate(row) else row


def _validate(batch: pa.RecordBatch) -> Exception | None:
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid as error:
        return error
    return None
