"""Write a table in the formats that users' next step reads."""

import csv
import io
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa

from logprobe.core.errors import LogprobeError, warn
from logprobe.io.table import renumber_rows
from logprobe.io.writing.atomic import explain_write_errors, is_stream, temporary_beside, writing_output
from logprobe.io.writing.formula_cells import is_formula, would_call
from logprobe.io.writing.parquet import export_parquet, export_parquet_parts, join_parquet_files
from logprobe.io.writing.values import plain_values, sheet_cells, to_json
from logprobe.io.writing.xlsx import write_xlsx

FORMATS = ("csv", "tsv", "jsonl", "parquet", "xlsx")
BINARY = ("parquet", "xlsx")

_INFINITIES = {math.inf: "Inf", -math.inf: "-Inf"}
_ROWS_AT_ONCE = 10_000


def format_of(path: Path, formats: tuple[str, ...] = FORMATS) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in formats:
        raise LogprobeError(f"Can't tell a format from the name {path}. End it with .{', .'.join(formats)}.")
    return suffix


def write_file(frame: pd.DataFrame, path: Path, guard_formulas: bool | None = None, format: str | None = None) -> int:
    """Write a frame, by default in the format that the suffix names. Return the number of cells that were guarded."""
    format = format or format_of(path)
    with writing_output(path) as temporary, temporary.open("wb") as file:
        return write(frame, file, format, guard_formulas)


def write_parts(parts: Iterator[pa.Table], path: Path, guard_formulas: bool | None = None) -> None:
    """One or more tables of one schema as one file. Only a workbook needs them all in memory."""
    format = format_of(path)
    n_guarded = 0
    with writing_output(path) as temporary, temporary.open("wb") as file:
        if format == "parquet":
            export_parquet_parts(parts, file)
        else:
            for number, part in enumerate([pa.concat_tables(parts)] if format == "xlsx" else parts):
                frame = part.to_pandas(integer_object_nulls=True)
                n_guarded += write(frame, file, format, guard_formulas, header=number == 0)
    note_guarded(n_guarded, path, guard_formulas)


def write_frames(frames: Iterable[pd.DataFrame], path: Path, guard_formulas: bool | None = None) -> int:
    """Write frames with the same columns, whose types may differ, as one file that is no workbook.

    After any failure, the frames that were finished are kept beside `path`, which stays as it was. Return the number
    of cells that were guarded.
    """
    format = format_of(path)
    n_rows = n_guarded = 0
    with writing_output(path) as temporary:
        # A Parquet column's type is known only after the last frame, so until then each frame is a file in a folder.
        work = temporary_beside(temporary) if format == "parquet" else temporary
        try:
            with explain_write_errors(path):
                for number, frame in enumerate(frames):
                    with _appending(work / f"{number:06d}.parquet" if format == "parquet" else work) as file:
                        n_guarded += write(frame, file, format, guard_formulas, header=number == 0)
                    n_rows += len(frame)
                if format == "parquet":
                    join_parquet_files(sorted(work.iterdir()), temporary)
        except BaseException as error:
            if n_rows:
                _keep_finished_rows(work, path, n_rows, error)
            raise
        finally:
            shutil.rmtree(work, ignore_errors=True)
    return n_guarded


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    """Open a file to add to it. If that fails, the file is again as it was."""
    path.parent.mkdir(exist_ok=True)
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            yield file
    except BaseException:
        with suppress(OSError):
            os.truncate(path, size) if size else path.unlink()
        raise


def _keep_finished_rows(work: Path, path: Path, n_rows: int, error: BaseException) -> None:
    """Give the finished rows a name of their own, which needs no room on the disk, and tell the user where they are."""
    try:
        folder = Path(mkdtemp(prefix="logprobe-")) if is_stream(path) else work.parent
        suffix = "" if work.is_dir() else path.suffix
        names = (folder / f"{path.stem}.unfinished{f'-{n}' * (n > 1)}{suffix}" for n in count(1))
        kept = work.rename(next(name for name in names if not os.path.lexists(name)))
    except OSError:
        return
    wording = "The first {count:row} are kept in {kept}."
    if not isinstance(error, LogprobeError):
        return warn(wording, kind="unfinished output", count=n_rows, kept=kept)
    fields: dict[str, Any] = {"kind": error.kind, "place": error.place, "option": error.option}
    raise LogprobeError("{cause} " + wording, **fields, count=n_rows, cause=error, kept=kept) from error


def write(
    frame: pd.DataFrame, file: BinaryIO, format: str, guard_formulas: bool | None = None, header: bool = True
) -> int:
    """Write a frame, and return the number of cells of csv or tsv that got an apostrophe before them.

    By default those are the cells that would call a function or a program. With `guard_formulas` they are all that a
    spreadsheet would take for a formula, or none.
    """
    frame = renumber_rows(frame)
    n_guarded = 0
    if format == "parquet":
        export_parquet(frame, file)
    elif format == "xlsx":
        write_xlsx(frame, file)
    elif format == "jsonl":
        names = list(map(str, frame.columns))
        for rows in _blocks(frame, plain_values):
            file.write("".join(to_json(dict(zip(names, row, strict=True))) + "\n" for row in rows).encode())
    else:
        for block in chain([[frame.columns] * header], _blocks(frame, _as_r_spells)):
            n_guarded += _write_delimited(block, file, "," if format == "csv" else "\t", guard_formulas)
    return n_guarded


def guarded_cells(n_guarded: int) -> str:
    return f"{n_guarded:,} cell{'s' * (n_guarded != 1)} that a spreadsheet would run got an apostrophe"


def note_guarded(n_guarded: int, path: Path, guard_formulas: bool | None) -> None:
    """Count the guarded cells for a caller that has no summary, unless the user has asked for the guard."""
    if n_guarded and guard_formulas is None:
        warn(f"In {path}, {guarded_cells(n_guarded)}. For the exact text, write jsonl, parquet or xlsx.")


def _blocks(frame: pd.DataFrame, values: Any) -> Iterator[Iterable[tuple[Any, ...]]]:
    for first in range(0, len(frame), _ROWS_AT_ONCE):
        yield zip(*(values(column) for _, column in frame.iloc[first : first + _ROWS_AT_ONCE].items()), strict=True)


def _as_r_spells(column: pd.Series) -> list[Any]:
    """R takes Python's True for text. pandas reads R's spelling too."""
    values = sheet_cells(column)
    if column.dtype.kind == "b" or column.dtype == object:
        return [str(value).upper() if isinstance(value, bool) else value for value in values]
    if column.dtype.kind == "f" and column.isin(_INFINITIES).any():
        return [_INFINITIES.get(value, value) for value in values]
    return values


def _write_delimited(rows: Iterable[Iterable[Any]], file: BinaryIO, delimiter: str, guard_formulas: bool | None) -> int:
    n_guarded = 0
    needs_guard = is_formula if guard_formulas else would_call

    def guarded(cell: str) -> str:
        nonlocal n_guarded
        n_guarded += 1
        return f"'{cell}"

    if guard_formulas is not False:
        rows = ([guarded(c) if isinstance(c, str) and needs_guard(c) else c for c in row] for row in rows)
    buffer = _UnixLines()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    file.write(buffer.getvalue().encode())
    return n_guarded


class _UnixLines(io.StringIO):
    """Ends rows with LF. Asking csv for that would stop it from quoting a lone CR in a cell."""

    def write(self, row: str) -> int:
        return super().write(row[:-2] + "\n")
