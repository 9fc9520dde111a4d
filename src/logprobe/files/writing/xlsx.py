"""Workbooks in which text is always text: never a formula, a link or a number."""

import datetime
import io
import math
from typing import Any, BinaryIO

import pandas as pd
import xlsxwriter

from logprobe.errors import LogprobeError
from logprobe.files.writing.values import cells

_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 1_048_575, 16_384, 32_767  # Excel's, below a header


def check_fits(frame: pd.DataFrame) -> None:
    if len(frame) > _MAX_ROWS or frame.shape[1] > _MAX_COLUMNS:
        raise LogprobeError(
            f"A sheet can't hold {len(frame):,} rows of {frame.shape[1]:,} columns. Write csv or parquet."
        )
    for name, values in frame.items():
        for row, value in enumerate([name, *([] if pd.api.types.is_numeric_dtype(values) else cells(values))]):
            if (length := len(str(value))) > _MAX_CHARACTERS:
                raise LogprobeError(
                    f"Row {row:,} of {name!r:.60} has {length:,} characters, and a cell of a workbook holds "
                    f"{_MAX_CHARACTERS:,}. Write csv or parquet."
                )


def write_xlsx(frame: pd.DataFrame, file: BinaryIO) -> None:
    check_fits(frame)
    packed = io.BytesIO()  # XlsxWriter would wrap the file's errors in its own, and write to it again after Ctrl-C
    book = xlsxwriter.Workbook(packed, {"in_memory": True, "remove_timezone": True})
    sheet, ordinary = book.add_worksheet("scores"), book.add_format()
    formats = {datetime.date: "yyyy-mm-dd", datetime.datetime: "yyyy-mm-dd hh:mm:ss"}
    dates = {kind: book.add_format({"num_format": pattern}) for kind, pattern in formats.items()}
    sheet.set_row(0, None, book.add_format({"bold": True}))
    sheet.freeze_panes(1, 0)

    def write(row: int, column: int, value: Any) -> None:
        if isinstance(value, bool):
            sheet.write_boolean(row, column, value)
        elif (isinstance(value, float) and math.isfinite(value)) or (isinstance(value, int) and abs(value) < 10**15):
            sheet.write_number(row, column, value)
        elif isinstance(value, datetime.date):
            sheet.write_datetime(row, column, value, dates.get(type(value), dates[datetime.datetime]))
        elif (text := str(value)).startswith("<r>") and text.endswith(
            "</r>"
        ):  # XlsxWriter would take it for its own markup
            sheet.write_rich_string(row, column, text[:1], ordinary, text[1:])
        elif text:
            sheet.write_string(row, column, text)

    for column, (name, values) in enumerate(frame.items()):
        for row, value in enumerate([str(name), *cells(values)]):
            if value is not None:
                write(row, column, value)
    book.close()
    file.write(packed.getbuffer())
