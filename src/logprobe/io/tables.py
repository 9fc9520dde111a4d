"""A file's records, gathered into a table or into several. The first fault ends the reading."""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import pandas as pd
import pyarrow as pa

from logprobe.core.errors import LogprobeError, warn
from logprobe.io import limits
from logprobe.io.chunks import unpacked_whole
from logprobe.io.columns import field_at, find_field, listed
from logprobe.io.field.tables import field_table
from logprobe.io.formats import parquet
from logprobe.io.formats.header import is_filled
from logprobe.io.frames import table_of_frame
from logprobe.io.options import ReadOptions
from logprobe.io.reader import batches_of, place_of, read_records, schema_of
from logprobe.io.record import Doubt, Fault, Layout, Place, Record
from logprobe.io.sources import Source
from logprobe.io.table import Origin, Presets, Table, column_of, frame_of


def table_of(source: Source, reading: ReadOptions) -> Table:
    return next(tables_of(unpacked_whole(source), reading, math.inf))


def tables_of(source: Source, reading: ReadOptions, part_bytes: float) -> Iterator[Table]:
    """One or more parts of about that size. A later one has all the columns of the first."""
    if (whole := field_table(source, reading)) is not None:
        yield whole
        return
    layout, records = read_records(source, reading)
    for note in layout.notes:
        warn(note)
    if layout.in_batches:
        parts = _parts_of_batches(source, layout, part_bytes)
    else:
        parts = _parts(source, layout, records, part_bytes)
    first = None
    for part in parts:
        part = with_fields(part, reading.named, first)
        first = first or part
        yield replace(
            part,
            plain=layout.format == "text",
            assumed_header=layout.has_cells and reading.header_row is None and layout.unnamed != layout.header,
            has_cells=layout.has_cells,
            presets=Presets(layout.format.upper(), "text") if layout.format in ("fasta", "wet") else None,
            encoding=None if layout.in_batches or layout.format == "workbook" else layout.encoding,
        )


def with_fields(table: Table, named: Iterable[Any], first: Table | None = None) -> Table:
    """With a column for each named field that lies inside another, such as page.text, and for each of `first`."""
    frame = table.frame
    nested = [name for name in named if isinstance(name, str) and "." in name]
    if first is not None:
        frame = frame.assign(**{name: None for name in first.frame if name not in frame and name not in nested})
    for name in nested:
        column, *keys = find_field(frame.columns, name, table.name)
        if not keys:
            continue
        values = [field_at(cell, keys) for cell in frame[column].tolist()]
        if first is None and values and all(value is None for value in values):
            inside = next((cell for cell in frame[column] if isinstance(cell, dict)), {})
            raise LogprobeError(
                f"No row of {table.name} has the field {name!r}. {column!r} holds {listed(inside) or 'no fields'}."
            )
        frame = frame.assign(**{name: column_of(values).array})
    return replace(table, frame=frame)


def _parts(source: Source, layout: Layout, records: Iterator[Record], part_bytes: float) -> Iterator[Table]:
    n_read = 0
    while True:
        numbers = array("q")
        rows: list[Any] = []  # of JSON, each record's fields; else the cells, row after row
        doubts: list[tuple[int, Doubt]] = []
        add = rows.append if layout.format in ("jsonl", "json") else rows.extend
        n_bytes = 0
        record = Record(0, 1, 0, b"")
        for record in records:
            if record.fault:
                raise record.fault.at(place_of(source, layout, record, n_read))
            if record.doubts:
                doubts += [(len(numbers), doubt) for doubt in record.doubts]
            n_read += 1
            numbers.append(record.line or n_read)
            add(record.cells)
            n_bytes += record.size
            if n_bytes > part_bytes:
                break
        if not n_read and not layout.header:
            raise LogprobeError(f"{source.name} is empty. Give a table with a header and rows.")
        if numbers or not n_read:
            name, unit, _ = place_of(source, layout, record, 0)
            frame = _under_header(rows, layout) if layout.header else _by_key(rows, name)
            yield Table(frame, [Origin(name, unit, numbers)], doubts)
        if n_bytes <= part_bytes:
            return


def _under_header(cells: list[Any], layout: Layout) -> pd.DataFrame:
    """A column with neither a name nor a value is none."""
    columns = {}
    for i, name in enumerate(layout.header):
        values = cells[i :: len(layout.header)]
        if name not in layout.unnamed or any(map(is_filled, values)):
            columns[name] = column_of(values)
    return pd.DataFrame(columns)


def _by_key(records: list[dict[str, Any]], name: str) -> pd.DataFrame:
    keys = dict.fromkeys(chain.from_iterable(records))
    limits.check_columns(name, len(keys))
    if limits.is_too_sparse(len(keys) * len(records), sum(map(len, records))):
        raise LogprobeError(
            f"The records of {name} have so many different keys that a table of them would be over the limit of "
            f"{limits.MAX_EMPTY_CELLS:,} empty cells. Put the keys that vary inside one object."
        )
    return frame_of(records)


def _parts_of_batches(source: Source, layout: Layout, part_bytes: float) -> Iterator[Table]:
    schema = schema_of(source, layout)
    if layout.format == "parquet" and schema.names and part_bytes == math.inf:
        parquet.check_size(source)
    batches: list[pa.RecordBatch] = []
    start = n_bytes = 0
    for row, batch in batches_of(source, layout):
        if isinstance(batch, Fault):
            raise batch.at(Place("row", row + 1, source.name))
        if n_bytes > part_bytes:
            yield table_of_frame(pa.Table.from_batches(batches, schema), source.name, start + 1)
            batches.clear()
            start = row
            n_bytes = 0
        batches.append(batch)
        n_bytes += batch.nbytes
        limits.check_unpacked(source.name, n_bytes, row - start)
    yield table_of_frame(pa.Table.from_batches(batches, schema), source.name, start + 1)
