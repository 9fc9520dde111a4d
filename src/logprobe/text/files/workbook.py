"""Excel workbooks."""

import io
import re
import zipfile
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from logprobe.errors import LogprobeError, first_line
from logprobe.files.columns import folded, listed
from logprobe.text.files.header import filled, find_header, frame_of, row_with_names
from logprobe.text.files.table import Reading, Table, numbered

MAX_UNPACKED_BYTES = 500_000_000
MAX_CELLS = 100_000_000  # in the rectangle that a sheet spans, all of which the reader allocates

_LAST_CELL = re.compile(rb'dimension ref="(?:[A-Z]+\d+:)?([A-Z]+)(\d+)"')
_NUMBER_FORMAT = re.compile(rb'numFmtId="(?!0"|49")')  # neither General nor Text


def read_workbook(data: bytes, name: str, reading: Reading) -> Table:
    try:
        _check_size(data, name)
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            sheet = _choose_sheet(book, name, reading)
            cells = _unmerged(book.get_sheet_by_name(sheet))
    except (CalamineError, zipfile.BadZipFile) as error:
        raise LogprobeError(
            f"Can't read {name} as a workbook ({first_line(error)}). Save it again as .xlsx, without a password."
        ) from error
    source = f"{name} (sheet {sheet!r})"
    numbers = [i + 1 for i, row in enumerate(cells) if filled(row)]
    if not numbers:
        raise LogprobeError(f"{source} is empty. Choose another with --sheet.")
    rows = [tuple(map(_as_typed, cells[number - 1])) for number in numbers]
    header = find_header(rows, numbers, reading)
    frame, place = frame_of(rows, header, source, reading), numbered("row", numbers[header + 1 :], source)
    return Table(source, frame, place, assumed_header=reading.header_row is None, hides_formats=_has_formats(data))


def _unmerged(sheet: CalamineSheet) -> list[list[Any]]:
    """A cell that is merged over several rows holds for each of them, but is stored in the first alone."""
    cells = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in cells[top + 1 : bottom + 1] if column == right else ():
            if filled(row) and column < len(row):
                row[column] = cells[top][column]
    return cells


def _has_formats(data: bytes) -> bool:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        styles = archive.read("xl/styles.xml") if "xl/styles.xml" in archive.namelist() else b""
    return _NUMBER_FORMAT.search(styles.partition(b"cellXfs")[2]) is not None


def _as_typed(cell: Any) -> Any:
    """Excel stores 7 as 7.0, and the word TRUE as a truth value."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return None if cell == "" else cell


def _choose_sheet(book: CalamineWorkbook, name: str, reading: Reading) -> str:
    names = book.sheet_names
    if reading.sheet is not None:
        numbers = {str(i + 1): sheet for i, sheet in enumerate(names)}
        found = (numbers | {folded(sheet): sheet for sheet in names}).get(folded(reading.sheet))
        if found is None or str(reading.sheet).startswith("-"):
            raise LogprobeError(f"{name} has no sheet {reading.sheet!r}. Its sheets, from 1, are {listed(names)}.")
        return found
    visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    if len(visible) == 1:
        return visible[0]
    tops = {sheet: book.get_sheet_by_name(sheet).to_python(nrows=20) for sheet in visible}
    used = [sheet for sheet, rows in tops.items() if rows] or names[:1]
    hits = {sheet: sum(row_with_names(tops[sheet], (n,)) is not None for n in reading.named) for sheet in used}
    fitting = [sheet for sheet in used if hits[sheet] == max(hits.values())]
    if len(fitting) > 1:
        raise LogprobeError(f"{name} has several sheets: {listed(used)}. Choose one with --sheet, by name or number.")
    return fitting[0]


def _check_size(data: bytes, name: str) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_UNPACKED_BYTES:
            raise LogprobeError(
                f"{name} unpacks to {size / 1e6:,.0f} MB, and the limit for a workbook is "
                f"{MAX_UNPACKED_BYTES / 1e6:,.0f} MB. Save the sheet as CSV."
            )
        for member in (member for member in archive.namelist() if re.search(r"worksheets/[^/]*\.xml$", member)):
            with archive.open(member) as sheet:
                last = _LAST_CELL.search(sheet.read(8192))
            if last and int(last[2]) * sum((c - 64) * 26**i for i, c in enumerate(reversed(last[1]))) > MAX_CELLS:
                raise LogprobeError(
                    f"A sheet of {name} reaches to cell {(last[1] + last[2]).decode()}, and the limit is "
                    f"{MAX_CELLS:,} cells. Delete the stray cells, or save the sheet as CSV."
                )
