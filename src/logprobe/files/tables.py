"""A file's records, gathered into a table or into several. The first fault ends the reading."""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from logprobe.errors import LogprobeError, warn
from logprobe.files import limits
from logprobe.files.chunks import unpacked_whole
from logprobe.files.columns import field_at, find_field, listed
from logprobe.files.formats import parquet
from logprobe.files.formats.header import is_filled
from logprobe.files.frames import table_of_frame
from logprobe.files.reader import place_of, read_records
from logprobe.files.record import Doubt, Fault, Layout, Place, Reading, Record
from logprobe.files.sources import Source
from logprobe.files.table import Origin, Table, column_of


def table_of(source: Source, reading: Reading) -> Table:
    return next(tables_of(unpacked_whole(source), reading, math.inf))


def tables_of(source: Source, reading: Reading, part_bytes: float) -> Iterator[Table]:
    """One or more parts of about that size. A later one has all the columns of the first."""
    layout, records = read_records(source, reading)
    for note in layout.notes:
        warn(note)
    if layout.format == "parquet":
        parts = _parquet_parts(source, part_bytes)
    else:
        parts = _parts(source, layout, records, part_bytes)
    has_cells = layout.format in ("csv", "workbook")
    first = None
    for part in parts:
        part = with_fields(part, reading.named, first)
        first = first or part
        yield replace(
            part,
            plain=layout.format == "text",
            assumed_header=has_cells and reading.header_row is None,
            hides_formats=layout.hides_formats,
            has_cells=has_cells,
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


def _parts(source: Source, layout: Layout, records: Iterable[Record], part_bytes: float) -> Iterator[Table]:
    is_json = layout.format in ("jsonl", "json")
    rows = _Rows(source, layout)
    n_bytes = 0
    for number, record in enumerate(records):
        if record.fault:
            raise record.fault.at(place_of(source, layout, record, number))
        if n_bytes > part_bytes:
            yield rows.table()
            rows = _Rows(source, layout)
            n_bytes = 0
        if record.doubts:
            rows.doubts += [(len(rows.numbers), doubt) for doubt in record.doubts]
        if record.line is None:
            rows.unit = "record"
        rows.numbers.append(record.line or number + 1)
        if is_json:
            rows.add_fields(record.cells)
        else:
            rows.cells += record.cells
        n_bytes += record.size
    if not rows.numbers and not layout.header:
        raise LogprobeError(f"{source.name} is empty. Give a table with a header and rows.")
    yield rows.table()


class _Rows:
    def __init__(self, source: Source, layout: Layout) -> None:
        self._layout = layout
        self._name, self.unit, _ = place_of(source, layout, Record(0, 1, 0, b""), 0)
        self.numbers = array("q")
        self.doubts: list[tuple[int, Doubt]] = []
        self.cells: list[Any] = []  # row after row, under the layout's header
        self._fields: dict[str, list[Any]] = {}  # of JSON. A column ends at its last value.
        self._n_filled = 0

    def add_fields(self, fields: dict[str, Any]) -> None:
        row = len(self.numbers) - 1
        self._n_filled += len(fields)
        for key, value in fields.items():
            column = self._fields.get(key)
            if column is None or len(column) < row:
                column = self._fields.setdefault(key, [])
                self._check_size()
                column += [None] * (row - len(column))
            column.append(value)

    def table(self) -> Table:
        self._check_size()
        header = self._layout.header
        columns = {key: values + [None] * (len(self.numbers) - len(values)) for key, values in self._fields.items()}
        for i, name in enumerate(header):
            values = self.cells[i :: len(header)]
            if name not in self._layout.unnamed or any(map(is_filled, values)):
                columns[name] = values
        frame = pd.DataFrame({name: column_of(values) for name, values in columns.items()})
        return Table(frame, [Origin(self._name, self.unit, self.numbers)], self.doubts)

    def _check_size(self) -> None:
        limits.check_columns(self._name, len(self._fields))
        if limits.is_too_sparse(len(self._fields) * len(self.numbers), self._n_filled):
            raise LogprobeError(
                f"The records of {self._name} have so many different keys that a table of them would be over the "
                f"limit of {limits.MAX_EMPTY_CELLS:,} empty cells. Put the keys that vary inside one object."
            )


def _parquet_parts(source: Source, part_bytes: float) -> Iterator[Table]:
    schema = parquet.schema_of(source)
    if schema.names and part_bytes == math.inf:
        parquet.check_size(source)
    batches: list[pa.RecordBatch] = []
    start = n_bytes = 0
    for row, batch in parquet.batches_of(source):
        if isinstance(batch, Fault):
            raise batch.at(Place(source.name, "row", row + 1))
        if n_bytes > part_bytes:
            yield table_of_frame(pa.Table.from_batches(batches, schema), source.name, start + 1)
            batches.clear()
            start = row
            n_bytes = 0
        batches.append(batch)
        n_bytes += batch.nbytes
        limits.check_unpacked(source.name, n_bytes)
    yield table_of_frame(pa.Table.from_batches(batches, schema), source.name, start + 1)
