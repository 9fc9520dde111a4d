"""Excel workbooks."""

import io
import zipfile
import zlib
from collections import defaultdict
from dataclasses import replace
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from logprobe.core.errors import LogprobeError, first_line
from logprobe.io import limits
from logprobe.io.columns import fold_name, listed
from logprobe.io.formats.header import FIRST_ROWS, find_header, is_filled, row_with_names, with_header
from logprobe.io.formats.sheets import errors_in, formatted_numbers
from logprobe.io.options import ReadOptions
from logprobe.io.record import Doubt, Layout, Record, Records
from logprobe.io.sources import Source, open_source
from logprobe.io.streams import unpack_whole

_DAMAGE = (CalamineError, zipfile.BadZipFile, zlib.error, ParseError, EOFError, KeyError, StopIteration, ValueError)
_FORMATTED = "the sheet shows a number or a date in a format, such as 50% for 0.5, and stores only its value"


def read(source: Source, layout: Layout, reading: ReadOptions) -> tuple[Layout, Records]:
    with open_source(unpack_whole(source)) as file:
        data = file.read()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            limits.check_unpacked(source.name, sum(member.file_size for member in archive.infolist()))
            with CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
                sheet = _choose_sheet(book, archive, source.name, reading)
                errors = errors_in(archive, sheet, source.name)
                grid = _grid(book.get_sheet_by_name(sheet), errors)
            formatted = list(formatted_numbers(archive, sheet))
            layout = replace(layout, format="workbook", sheet=sheet)
    except BaseException as error:
        if not isinstance(error, _DAMAGE) and type(error).__name__ != "PanicException":  # Rust's, which has no import
            raise
        raise LogprobeError(
            f"Can't read {source.name} as a workbook ({first_line(error)}). "
            "Save it again as .xlsx, or if it is an archive, unpack it."
        ) from error

    name = name_of_sheet(source, layout)
    first = (reading.header_row or 1) - 1
    indices = [i for i in range(first, len(grid)) if any(map(is_filled, grid[i]))]
    if not indices:
        raise LogprobeError(f"{name} is empty. Choose another with sheet=.")
    top = [list(map(_as_typed, grid[i])) for i in indices[:FIRST_ROWS]]
    header = find_header(top, reading)
    layout = with_header(layout, top, header, reading, name)
    return layout, _records(grid, indices[header + 1 :], _doubts(errors, formatted, layout))


def records_of(source: Source, layout: Layout, reading: ReadOptions) -> Records:
    """The layout's offset counts records."""
    _, records = read(source, layout, reading.replace(sheet=layout.sheet))
    yield from islice(records, layout.offset, None)


def name_of_sheet(source: Source, layout: Layout) -> str:
    return source.name if layout.sheet is None else f"{source.name} (sheet {layout.sheet!r})"


def _doubts(
    errors: dict[tuple[int, int], str], formatted: list[tuple[int, int]], layout: Layout
) -> dict[int, tuple[Doubt, ...]]:
    doubts: dict[int, tuple[Doubt, ...]] = defaultdict(tuple)
    for (row, column), shown in errors.items():
        message = f"the cell holds no text, but the error or uncomputed formula {shown[:40]}"
        doubts[row] += (Doubt(layout.header[column], message, "fault"),)
    of_columns = [Doubt(name, _FORMATTED, "ambiguous") for name in layout.header]
    for row, column in formatted:
        doubts[row] += tuple(of_columns[column : column + 1])
    return doubts


def _records(grid: list[list[Any]], indices: list[int], doubts: dict[int, tuple[Doubt, ...]]) -> Records:
    for number, i in enumerate(indices):
        yield Record(number, i + 1, 0, b"", None, list(map(_as_typed, grid[i])), doubts.get(i, ()))


def _grid(sheet: CalamineSheet, errors: dict[tuple[int, int], str]) -> list[list[Any]]:
    grid = sheet.to_python(skip_empty_area=False)
    if errors:  # calamine leaves out a last row or column that has no value
        width = max(len(grid[0]) if grid else 0, *(column + 1 for _, column in errors))
        grid += [[] for _ in range(len(grid), max(errors)[0] + 1)]
        grid = [cells + [""] * (width - len(cells)) for cells in grid]
    for (row, column), shown in errors.items():
        grid[row][column] = shown
    # A cell that is merged over several rows holds for each of them, but is stored in the first alone.
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for cells in grid[top + 1 : bottom + 1]:
            if left == right and left < len(cells) and any(map(is_filled, cells)):
                cells[left] = grid[top][left]
    return grid


def _as_typed(cell: Any) -> Any:
    """Excel stores 7 as 7.0, and the word TRUE as a truth value."""
    kind = type(cell)
    if kind is str:
        return cell or None
    if kind is float and cell.is_integer() and -(2**53) < cell < 2**53:
        return int(cell)
    return str(cell).upper() if kind is bool else cell


def _choose_sheet(book: CalamineWorkbook, archive: zipfile.ZipFile, name: str, reading: ReadOptions) -> str:
    names = book.sheet_names
    if reading.sheet is not None:
        by_number = {str(number): sheet for number, sheet in enumerate(names, 1)}
        by_name = {fold_name(sheet): sheet for sheet in names}
        found = reading.sheet if reading.sheet in names else (by_number | by_name).get(fold_name(reading.sheet))
        if found is None or (found != reading.sheet and str(reading.sheet).startswith("-")):
            raise LogprobeError(f"{name} has no sheet {reading.sheet!r}. Its sheets, from 1, are {listed(names)}.")
        return str(found)
    visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    if len(visible) == 1:
        return visible[0]

    hits = {}
    too_large = None
    for sheet in visible:
        try:
            errors_in(archive, sheet, name)
        except LogprobeError as error:
            too_large = error
            continue
        if top := book.get_sheet_by_name(sheet).to_python(nrows=20):
            hits[sheet] = sum(row_with_names(top, (column,)) is not None for column in reading.named)
    if too_large and not any(hits.values()):  # then it may be the one that is meant
        raise too_large
    fitting = [sheet for sheet, count in hits.items() if count == max(hits.values())]
    if len(fitting) > 1:
        raise LogprobeError(f"{name} has several sheets: {listed(hits)}. Choose one with sheet=, by name or number.")
    return (fitting or names)[0]
