"""Write a table in the formats that users' next step reads."""

import csv
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.errors import LogprobeError
from logprobe.results.atomic import replacing

FORMATS = ("csv", "tsv", "jsonl", "parquet")


def format_of(path: Path) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise LogprobeError(f"Can't tell a format from the name {path}. End it with .{', .'.join(FORMATS)}.")
    return suffix


def write_file(table: pa.Table, path: Path) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        write(table, file, format_of(path))


def write(table: pa.Table, file: BinaryIO, format: str) -> None:
    if format == "parquet":
        pq.write_table(table, file)
        return
    blocks = _json_lines(table) if format == "jsonl" else _delimited(table, "," if format == "csv" else "\t")
    for block in blocks:
        file.write(block.encode())


def to_json(value: Any) -> str:
    """Valid JSON, which has no infinity: such a perplexity is written as null, beside its logarithm."""
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list) else value


def _json_lines(table: pa.Table) -> Iterator[str]:
    for batch in table.to_batches(10_000):
        yield "".join(to_json(row) + "\n" for row in batch.to_pylist())


def _delimited(table: pa.Table, delimiter: str) -> Iterator[str]:
    """Null is an empty cell, and a list is JSON."""

    def lines(rows: Any) -> str:
        buffer = _UnixLines()
        csv.writer(buffer, delimiter=delimiter).writerows(rows)
        return buffer.getvalue()

    yield lines([table.column_names])
    for batch in table.to_batches(10_000):
        yield lines(zip(*map(cells, batch.columns), strict=True))


class _UnixLines(io.StringIO):
    """Ends rows with LF. Asking csv for that would stop it from quoting a lone CR in a cell."""

    def write(self, row: str) -> int:
        return super().write(row[:-2] + "\n")


def cells(column: pa.Array) -> list[Any]:
    """A column's values, each of which fits one cell."""
    values: list[Any] = column.to_pylist()
    return (
        [None if value is None else to_json(value) for value in values] if pa.types.is_nested(column.type) else values
    )
