"""Workbooks in which text is always text: never a formula, a link or a number."""

import datetime
import io
import math
import re
from typing import Any, BinaryIO

import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.io.writing.values import sheet_cells

_MARKUP = re.compile(r"(?s)<r>.*</r>")  # XlsxWriter would take it for its own
_FIRST_DAY = (1900, 3, 1)  # Excel has no year before 1900, and counts a 29 February in that one
_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 1_048_575, 16_384, 32_767  # Excel's, below a header


def check_fits(frame: pd.DataFrame) -> None:
    if len(frame) > _MAX_ROWS or frame.shape[1] > _MAX_COLUMNS:
        raise LogprobeError(
            f"A sheet can't hold {len(frame):,} rows of {frame.shape[1]:,} columns. Write csv or parquet."
        )
    for name, values in frame.items():
        texts = [] if pd.api.types.is_numeric_dtype(values) else sheet_cells(values)
        for row, value in enumerate([name, *texts]):
            if (length := len(str(value).encode("utf-16-le")) // 2) > _MAX_CHARACTERS:
                raise LogprobeError(
                    f"Row {row:,} of {name!r:.60} has {length:,} characters, with an emoji counted as two, and a cell "
                    f"of a workbook holds {_MAX_CHARACTERS:,}. Write csv or parquet."
                )


def write_xlsx(frame: pd.DataFrame, file: BinaryIO, name: str = "scores") -> None:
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

    def write(row: int, column: int, value: Any) -> None:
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
                write(row, column, value)
    book.close()
    file.write(packed.getbuffer())


def _fits_as_number(value: Any) -> bool:
    """Excel keeps 15 digits."""
    if isinstance(value, int):
        return abs(value) < 10**15
    return isinstance(value, float) and math.isfinite(value)
