"""Copy some of a file's records into a file of the same format, unchanged wherever the format allows that."""

import codecs
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.io.formats.arrow import open_arrow, take_rows
from logprobe.io.names import suffix_of
from logprobe.io.record import Layout, Record
from logprobe.io.sources import Source
from logprobe.io.streams import compressing, line_encoding, read_head
from logprobe.io.writing.export import write_xlsx

Add = Callable[[Record], object]

_ROW_GROUP_BYTES = 32_000_000
_CODECS = ("snappy", "gzip", "brotli", "zstd", "lz4")


@contextmanager
def open_copy(source: Source, layout: Layout, path: Path) -> Iterator[Add]:
    """Yield a function that adds a record to the new file."""
    by_format = {"parquet": _copy_arrow, "arrow": _copy_arrow, "workbook": _copy_sheet, "json": _copy_json}
    if layout.format == "workbook" and suffix_of(path.name) != ".xlsx":
        path = path.with_name(f"{path.name}.xlsx")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        with compressing(file, layout.compression) as stream:
            yield from by_format.get(layout.format, _copy_lines)(source, layout, stream)
        file.flush()
        os.fsync(file.fileno())


def _copy_lines(source: Source, layout: Layout, file: BinaryIO) -> Iterator[Add]:
    top = read_head(source, replace(layout, offset=0), layout.offset)  # any byte-order mark, title and header
    file.write(_encode(top, layout))
    yield lambda record: file.write(_encode(record.raw, layout))


def _copy_json(source: Source, layout: Layout, file: BinaryIO) -> Iterator[Add]:
    """Write an array, unless the file's name promises a record on each line."""
    is_array = suffix_of(source.url) not in (".jsonl", ".ndjson")
    mark = codecs.BOM_UTF8 * (line_encoding(layout.encoding) != layout.encoding)
    before = mark + b"[\n" * is_array

    def add(record: Record) -> None:
        nonlocal before
        file.write(_encode(before + record.raw, layout))
        before = b",\n" if is_array else b"\n"

    yield add
    file.write(_encode(b"\n]\n" if is_array else b"\n", layout))


def _encode(raw: bytes, layout: Layout) -> bytes:
    if line_encoding(layout.encoding) == layout.encoding:
        return raw
    return raw.decode(errors="surrogatepass").encode(layout.encoding, "surrogatepass")


def _copy_sheet(source: Source, layout: Layout, file: BinaryIO) -> Iterator[Add]:
    """Write the values of one sheet, without its formats and formulas."""
    rows: list[list[Any]] = []
    yield lambda record: rows.append(record.cells)
    header = ["" if name in layout.unnamed else name for name in layout.header]
    write_xlsx(pd.DataFrame(rows, columns=header, dtype=object), file, (layout.sheet or "")[:31])


def _copy_arrow(source: Source, layout: Layout, file: BinaryIO) -> Iterator[Add]:
    with open_arrow(source, layout) as original:
        if layout.format == "parquet":
            codec = original.metadata.row_group(0).column(0).compression.lower()
            writer = pq.ParquetWriter(file, original.schema_arrow, compression=codec if codec in _CODECS else "none")
        elif isinstance(original, pa.ipc.RecordBatchFileReader):
            writer = pa.ipc.new_file(file, original.schema)
        else:
            writer = pa.ipc.new_stream(file, original.schema)
    with writer:
        rows = _RowGroups(writer)
        yield rows.add
        rows.flush()


class _RowGroups:
    """A buffer that gathers rows of Arrow's batches into row groups."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._size = 0
        self._batch: Any = None
        self._places: list[int] = []
        self._taken: list[pa.RecordBatch] = []

    def add(self, record: Record) -> None:
        batch, place = record.cells
        if batch is not self._batch:
            self._take()
            if self._size > _ROW_GROUP_BYTES:
                self.flush()
        self._batch = batch
        self._places.append(place)

    def flush(self) -> None:
        self._take()
        if self._taken:
            self._writer.write_table(pa.Table.from_batches(self._taken))
        self._taken = []
        self._size = 0

    def _take(self) -> None:
        if self._places:
            self._taken.append(take_rows(self._batch, self._places))
            self._places = []
            self._size += self._taken[-1].nbytes
