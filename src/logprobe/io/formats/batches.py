"""What Parquet and Arrow files share: their rows come in Arrow's batches, and a record is a place in one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa

from logprobe.core.errors import LogprobeError
from logprobe.io import limits
from logprobe.io.record import Fault, Format, Layout, Record, Records

Batches = Iterator[tuple[int, pa.RecordBatch | Fault]]  # runs of good rows, and faults, after their first row's number

UNREADABLE = (pa.ArrowException, OSError)
CHECK_IT = "Check that the file is whole."
_MOST_ROWS = 512
_BATCH_BYTES = 1_000_000


def layout_with(schema: pa.Schema, layout: Layout, format: Format, name: str) -> Layout:
    """A file that can't be opened has no header, and its one record has the fault."""
    limits.check_columns(name, len(schema.names))
    if len(set(schema.names)) < len(schema.names):
        raise LogprobeError(f"The columns of {name} need one distinct name each. Rename them.")
    return replace(layout, format=format, line=0, header=tuple(schema.names))


def records_in(batches: Iterable[tuple[int, pa.RecordBatch | Fault]]) -> Records:
    for first, batch in batches:
        if isinstance(batch, Fault):
            yield Record(first, None, 0, b"", batch)
            continue
        for i in range(len(batch)):
            yield Record(first + i, None, 0, b"", None, (batch, i))


def rows_at_once(row_bytes: int) -> int:
    return min(max(_BATCH_BYTES // max(row_bytes, 1), 1), _MOST_ROWS)


def take_rows(batch: pa.RecordBatch, places: list[int]) -> pa.RecordBatch:
    try:
        return batch.take(places)
    except pa.ArrowNotImplementedError:  # for view types
        return pa.concat_batches([batch.slice(place, 1) for place in places])


def sound_runs(batch: pa.RecordBatch, first: int) -> Batches:
    if _is_sound(batch):
        yield first, batch
        return
    for i in range(len(batch)):
        row = take_rows(batch, [i])
        yield first + i, row if _is_sound(row) else Fault("not valid UTF-8", "Write the file again.")


def _is_sound(batch: pa.RecordBatch) -> bool:
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
