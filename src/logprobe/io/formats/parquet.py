"""The rows of Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.core.errors import first_line
from logprobe.io import limits
from logprobe.io.formats.batches import CHECK_IT, UNREADABLE, Batches, records_in, rows_at_once, sound_runs
from logprobe.io.options import ReadOptions
from logprobe.io.record import Damage, Layout, Records
from logprobe.io.sources import Source, open_source
from logprobe.io.streams import unpack_whole


def schema_of(source: Source) -> pa.Schema:
    try:
        with parquet_file(source) as file:
            return file.schema_arrow
    except UNREADABLE:
        return pa.schema([])


@contextmanager
def parquet_file(source: Source) -> Iterator[Any]:
    """It is read a page at a time, however large its row groups are."""
    with open_source(unpack_whole(source)) as file:
        yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def records_of(source: Source, layout: Layout, reading: ReadOptions) -> Records:
    return records_in(batches_of(source, layout.offset))


def batches_of(source: Source, offset: int = 0) -> Batches:
    """From row `offset` on: runs of good rows, and the fault of each bad one, after the number of the first."""
    try:
        with parquet_file(source) as file:
            end = 0
            for group in range(file.num_row_groups):
                start = end
                end += file.metadata.row_group(group).num_rows
                if end > offset:
                    yield from _in_group(file, group, range(start, end), offset)
    except UNREADABLE as error:
        yield 0, Damage(f"the Parquet file is cut off or damaged ({first_line(error)})", CHECK_IT)


def check_size(source: Source) -> None:
    """What the file says of itself. Repeated values take far more room than it admits, so count them as they come."""
    with parquet_file(source) as file:
        metadata = file.metadata
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        n_values = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
    n_bytes = max(sum(group.total_byte_size for group in groups), n_values)
    limits.check_unpacked(source.name, n_bytes, metadata.num_rows)


def _in_group(file: Any, group: int, rows: range, offset: int) -> Batches:
    """Damage costs the rest of the row group."""
    at = rows.start
    reason = "the row group has fewer rows than it claims"
    try:
        for batch in file.iter_batches(_rows_at_once(file, group), [group], use_threads=False):
            if (skip := max(0, offset - at)) < len(batch):
                yield from sound_runs(batch.slice(skip), at + skip)
            at += len(batch)
    except MemoryError:  # Arrow's is one of its own errors too
        raise
    except UNREADABLE as error:
        reason = f"the row group is damaged ({first_line(error)})"
    for row in range(max(at, offset), rows.stop):
        yield row, Damage(reason, CHECK_IT)


def _rows_at_once(file: Any, group: int) -> int:
    """By the size of the average row as it is stored, and of the first as it unpacks."""
    stored = file.metadata.row_group(group)
    first = sum(batch.nbytes for batch, _ in zip(file.iter_batches(1, [group]), range(1), strict=False))
    return rows_at_once(max(stored.total_byte_size // max(1, stored.num_rows), first))
