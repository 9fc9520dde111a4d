"""Write a table in the formats that users' next step reads."""

import csv
import datetime
import io
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa

from logprobe.core.errors import LogprobeError, Place, warn
from logprobe.core.wording import plural
from logprobe.io.table import renumber_rows
from logprobe.io.writing.atomic import explain_write_errors, is_stream, temporary_beside, writing_output
from logprobe.io.writing.parquet import export_parquet, export_parquet_parts, join_parquet_files
from logprobe.io.writing.values import is_formula, plain_values, sheet_cells, to_json, would_call

FORMATS = ("csv", "tsv", "jsonl", "parquet", "xlsx")
BINARY = ("parquet", "xlsx")

_INFINITIES = {math.inf: "Inf", -math.inf: "-Inf"}
_ROWS_AT_ONCE = 10_000

_MARKUP = re.compile(r"(?s)<r>.*</r>")  # XlsxWriter would take it for its own
_FIRST_DAY = (1900, 3, 1)  # Excel has no year before 1900, and counts a 29 February in that one
_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 1_048_575, 16_384, 32_767  # Excel's, below a header


def format_of(path: Path, formats: tuple[str, ...] = FORMATS) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in formats:
        wording = "Can't tell a format from the name {path}. End it with .{suffixes}."
        raise LogprobeError(wording, kind="bad output", path=path, suffixes=", .".join(formats))
    return suffix


def write_file(frame: pd.DataFrame, path: Path, guard_formulas: bool | None = None, format: str | None = None) -> int:
    """Write a frame, by default in the format that the suffix names. Return the number of cells that were guarded."""
    format = format or format_of(path)
    with writing_output(path) as temporary, temporary.open("wb") as file:
        return write(frame, file, format, guard_formulas)


def write_parts(parts: Iterator[pa.Table], path: Path, guard_formulas: bool | None = None) -> None:
    """Write one or more Arrow tables of one schema as one file. Only a workbook needs them all in memory."""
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
        for rows in _row_blocks(frame, plain_values):
            file.write("".join(to_json(dict(zip(names, row, strict=True))) + "\n" for row in rows).encode())
    else:
        for block in chain([[frame.columns] * header], _row_blocks(frame, _cells_for_r)):
            n_guarded += _write_delimited(block, file, "," if format == "csv" else "\t", guard_formulas)
    return n_guarded


def guarded_cells(n_guarded: int) -> str:
    return f"{plural(n_guarded, 'cell')} that a spreadsheet would run got an apostrophe"


def note_guarded(n_guarded: int, path: Path, guard_formulas: bool | None) -> None:
    """Count the guarded cells for a caller that has no summary, unless the user has asked for the guard."""
    if n_guarded and guard_formulas is None:
        wording = "In {path}, {cells}. For the exact text, write jsonl, parquet or xlsx."
        warn(
            wording,
            kind="cells guarded",
            count=n_guarded,
            option="guard_formulas",
            path=path,
            cells=guarded_cells(n_guarded),
        )


def _row_blocks(frame: pd.DataFrame, values: Any) -> Iterator[Iterable[tuple[Any, ...]]]:
    for first in range(0, len(frame), _ROWS_AT_ONCE):
        yield zip(*(values(column) for _, column in frame.iloc[first : first + _ROWS_AT_ONCE].items()), strict=True)


def _cells_for_r(column: pd.Series) -> list[Any]:
    """Return cells with truth values and infinities as R spells them, which pandas reads too."""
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
    """A buffer that ends rows with LF. Asking csv for that would stop it from quoting a lone CR in a cell."""

    def write(self, row: str) -> int:
        return super().write(row[:-2] + "\n")


def check_fits(frame: pd.DataFrame) -> None:
    """Refuse a frame that a sheet of Excel can't hold."""
    if len(frame) > _MAX_ROWS or frame.shape[1] > _MAX_COLUMNS:
        wording = "A sheet can't hold {count:,} rows of {width:,} columns. Write csv or parquet."
        raise LogprobeError(wording, kind="too large for a sheet", count=len(frame), width=frame.shape[1])
    for name, values in frame.items():
        texts = [] if pd.api.types.is_numeric_dtype(values) else sheet_cells(values)
        for row, value in enumerate([name, *texts]):
            if (length := len(str(value).encode("utf-16-le")) // 2) > _MAX_CHARACTERS:
                raise LogprobeError(
                    "{place:capital} has {count:,} characters, with an emoji counted as two, and a cell of a workbook "
                    "holds {limit:,}. Write csv or parquet.",
                    kind="too large for a sheet",
                    place=Place("row", row, f"{name!r:.60}"),
                    count=length,
                    limit=_MAX_CHARACTERS,
                )


def write_xlsx(frame: pd.DataFrame, file: BinaryIO, name: str = "scores") -> None:
    """Write a workbook in which text is always text: never a formula, a link or a number."""
    check_fits(frame)
    packed = io.BytesIO()  # XlsxWriter would wrap the file's errors in its own, and write to it again after Ctrl-C
    import xlsxwriter  # only now, as few runs write a workbook

    book = xlsxwriter.Workbook(packed, {"in_memory": True, "remove_timezone": True})
    sheet = book.add_worksheet(name)
    ordinary = book.add_format()
    formats = {datetime.date: "yyyy-mm-dd", datetime.datetime: "yyyy-mm-dd hh:mm:ss"}
    dates = {kind: book.add_format({"num_format": pattern}) for kind, pattern in formats.items()}
    sheet.set_row(0, None, book.add_format({"bold": True}))
    sheet.freeze_panes(1, 0)

    def write_cell(row: int, column: int, value: Any) -> None:
        if isinstance(value, bool):
            sheet.write_boolean(row, column, value)
        elif _fits_as_number(value):
            sheet.write_number(row, column, value)
        elif isinstance(value, datetime.date) and _FIRST_DAY <= (value.year, value.month, value.day) < (10_000,):
            sheet.write_datetime(row, column, value, dates.get(type(value), dates[datetime.datetime]))
        elif _MARKUP.fullmatch(text := str(value)):
            sheet.write_rich_string(row, column, text[:1], ordinary, text[1:])
        elif text:
            sheet.write_string(row, column, text)

    for column, (label, values) in enumerate(frame.items()):
        for row, value in enumerate([str(label), *sheet_cells(values)]):
            if value is not None:
                write_cell(row, column, value)
    book.close()
    file.write(packed.getbuffer())


def _fits_as_number(value: Any) -> bool:
    """Say whether Excel would keep a value as a number. It keeps 15 digits."""
    if isinstance(value, int):
        return abs(value) < 10**15
    return isinstance(value, float) and math.isfinite(value)
