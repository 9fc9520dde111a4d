"""Write a table in the formats that users' next step reads."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa

from logprobe.errors import LogprobeError
from logprobe.files.table import renumbered
from logprobe.files.writing.atomic import replacing
from logprobe.files.writing.parquet import export_parquet, export_parquet_frames, export_parquet_parts
from logprobe.files.writing.values import cells, plain_values, to_json
from logprobe.files.writing.xlsx import write_xlsx

FORMATS = ("csv", "tsv", "jsonl", "parquet", "xlsx")
BINARY = ("parquet", "xlsx")

_FORMULA = re.compile(r"(?![+-]?([\d.,]+|Inf)\Z)(\s*[=+@-]|[\t\r])")  # but not a signed number
_INFINITIES = {math.inf: "Inf", -math.inf: "-Inf"}
_ROWS_AT_ONCE = 10_000


def format_of(path: Path, formats: tuple[str, ...] = FORMATS) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in formats:
        raise LogprobeError(f"Can't tell a format from the name {path}. End it with .{', .'.join(formats)}.")
    return suffix


def write_file(frame: pd.DataFrame, path: Path, guard_formulas: bool = False) -> None:
    format = format_of(path)
    with replacing(path) as temporary, temporary.open("wb") as file:
        write(frame, file, format, guard_formulas)


def write_parts(parts: Iterator[pa.Table], path: Path, guard_formulas: bool = False) -> None:
    """One or more tables of one schema as one file. Only a workbook needs them all in memory."""
    format = format_of(path)
    with replacing(path) as temporary, temporary.open("wb") as file:
        if format == "parquet":
            export_parquet_parts(parts, file)
        else:
            for number, part in enumerate([pa.concat_tables(parts)] if format == "xlsx" else parts):
                write(part.to_pandas(integer_object_nulls=True), file, format, guard_formulas, header=number == 0)


def write_frames(frames: Iterable[pd.DataFrame], path: Path, guard_formulas: bool = False) -> None:
    """Frames with the same columns, whose types may differ, as one file. It is no workbook."""
    format = format_of(path)
    with replacing(path) as temporary, temporary.open("wb") as file:
        if format == "parquet":
            export_parquet_frames(map(renumbered, frames), file, path.parent)
        else:
            for number, frame in enumerate(frames):
                write(frame, file, format, guard_formulas, header=number == 0)


def write(frame: pd.DataFrame, file: BinaryIO, format: str, guard_formulas: bool = False, header: bool = True) -> None:
    """`guard_formulas` puts an apostrophe before text in csv and tsv that a spreadsheet would run."""
    frame = renumbered(frame)
    if format == "parquet":
        export_parquet(frame, file)
    elif format == "xlsx":
        write_xlsx(frame, file)
    elif format == "jsonl":
        names = list(map(str, frame.columns))
        for rows in _blocks(frame, plain_values):
            file.write("".join(to_json(dict(zip(names, row, strict=True))) + "\n" for row in rows).encode())
    else:
        delimiter = "," if format == "csv" else "\t"
        file.write(_delimited([frame.columns] * header, delimiter, guard_formulas))
        for rows in _blocks(frame, _as_r_spells):
            file.write(_delimited(rows, delimiter, guard_formulas))


def _blocks(frame: pd.DataFrame, values: Any) -> Iterator[Iterable[tuple[Any, ...]]]:
    for first in range(0, len(frame), _ROWS_AT_ONCE):
        yield zip(*(values(column) for _, column in frame.iloc[first : first + _ROWS_AT_ONCE].items()), strict=True)


def _as_r_spells(column: pd.Series) -> list[Any]:
    """R takes Python's True for text. pandas reads R's spelling too."""
    values = cells(column)
    if column.dtype.kind == "b" or column.dtype == object:
        return [str(value).upper() if isinstance(value, bool) else value for value in values]
    if column.dtype.kind == "f" and column.isin(_INFINITIES).any():
        return [_INFINITIES.get(value, value) for value in values]
    return values


def _delimited(rows: Iterable[Iterable[Any]], delimiter: str, guard_formulas: bool) -> bytes:
    if guard_formulas:
        rows = ([f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row] for row in rows)
    buffer = _UnixLines()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    return buffer.getvalue().encode()


class _UnixLines(io.StringIO):
    """Ends rows with LF. Asking csv for that would stop it from quoting a lone CR in a cell."""

    def write(self, row: str) -> int:
        return super().write(row[:-2] + "\n")
