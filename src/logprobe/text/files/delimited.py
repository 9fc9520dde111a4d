"""CSV and TSV as people save them: any delimiter, quoted or not, with a title or without."""

import csv
import io
import re
from array import array
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from logprobe.errors import LogprobeError, warn
from logprobe.text.files.header import FIRST_ROWS, filled, find_header, frame_of, row_with_names
from logprobe.text.files.table import Reading, Table, numbered

DELIMITERS = ",\t;|"
_DECLARED = re.compile(r'"?sep=(.)"?(?=[\r\n])')  # Excel's first line
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_SAMPLE_CHARACTERS = 1 << 20


@dataclass
class _Grid:
    """The rows that are not empty, the line on which each begins, and the first thing wrong with them."""

    rows: list[tuple[str, ...]] = field(default_factory=list)
    lines: "array[int]" = field(default_factory=lambda: array("q"))
    header: int = 0
    fault: str | None = None
    uneven: bool = False  # empty cells had to be added to a row, or dropped


def read_delimited(text: str, name: str, usual: str, reading: Reading) -> Table:
    """`usual` is the delimiter that the file's suffix suggests."""
    allow_long_cells()
    declared = _DECLARED.match(text)
    text = text[declared.end() :] if declared else text
    delimiter = reading.delimiter or (declared[1] if declared else _delimiter(text, usual, reading))
    grid = _best_grid(text, delimiter, name, reading)
    if grid.fault is not None:
        raise LogprobeError(f"{name}, {grid.fault}")
    if not grid.rows:
        raise LogprobeError(f"{name} is empty. Give a table with a header and rows.")
    place = numbered("line", grid.lines[grid.header + 1 :], name)
    return Table(
        name, frame_of(grid.rows, grid.header, name, reading), place, assumed_header=reading.header_row is None
    )


def allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))


def _delimiter(text: str, usual: str, reading: Reading) -> str:
    """The one that gives a header with the named columns, and then the most rows as wide as that header."""

    def merit(delimiter: str, quoted: bool) -> tuple[bool, float]:
        grid = _parse(text[:_SAMPLE_CHARACTERS], delimiter, quoted, FIRST_ROWS)
        if not grid.rows:
            return False, 0
        header = max(0, find_header(grid.rows, grid.lines, reading))
        width, rest = len(grid.rows[header]), grid.rows[header:]
        alike = sum(len(row) == width for row in rest) / len(rest)
        is_named = row_with_names(grid.rows[header : header + 1], reading.named) is not None
        # Any delimiter that doesn't occur gives one column, so that is the last resort.
        return is_named, (0.01 * alike if width == 1 else (0.5 + alike) / (1 + header / len(rest)))

    candidates = dict.fromkeys(usual + DELIMITERS)
    return max(candidates, key=lambda delimiter: max(merit(delimiter, True), merit(delimiter, False)))


def _best_grid(text: str, delimiter: str, name: str, reading: Reading) -> _Grid:
    """Commas and semicolons come with standard quoting. Tabs come with or without it, so the cells must tell."""

    def grid(source: str, quoted: bool) -> _Grid:
        return _squared(_parse(source, delimiter, quoted), reading, source.lstrip().startswith('"'))

    if reading.quoting == "none" or '"' not in text:
        return grid(text, False)
    quoted = grid(text, True)
    if quoted.fault and '\\"' in text and not (escaped := grid(text.replace('\\"', '""'), True)).fault:
        quoted = escaped  # R's write.table puts a backslash before a quote in a cell
    if reading.quoting == "standard" or delimiter != "\t":
        return quoted
    bare = grid(text, False)
    neater = bare.uneven and not (quoted.uneven or quoted.fault)
    if bare.fault or neater or (bare.header >= 0 and any(map(_QUOTED.fullmatch, bare.rows[bare.header]))):
        if quoted.fault:
            return bare if bare.fault and len(bare.rows) > len(quoted.rows) else quoted
        for row, line in zip(quoted.rows, quoted.lines, strict=True):
            if any("\t" in cell and "\n" in cell for cell in row):
                warn(f"{name}, line {line:,}: quotes join several lines. If they are text, give --quoting none.")
                break
        return quoted
    if not quoted.fault and len(quoted.rows) < len(bare.rows) and len(bare.rows[0]) == 1:
        warn(f"{name}: quotes were taken as text. If they enclose cells of several lines, give --quoting standard.")
    if quoted.fault or len(bare.rows) != len(quoted.rows) or bare.rows == quoted.rows:
        return bare
    return quoted if _was_quoted(bare.rows[bare.header + 1 :], name) else bare


def _was_quoted(rows: list[tuple[str, ...]], name: str) -> bool:
    """Whether the quotes in these unprocessed cells follow the pattern of a program that adds them."""
    marked = [cell for row in rows for cell in row if '"' in cell]
    if not all(map(_QUOTED.fullmatch, marked)):
        return False
    if any('""' in cell for cell in marked):
        return True
    whole_column = len(rows) > 1 and any(all(row[i].startswith('"') for row in rows) for i in range(len(rows[0])))
    as_excel_does = all(("," in cell) == ('"' in cell) for row in rows for cell in row)
    if whole_column or as_excel_does:
        warn(
            f"{name}: the quotes around cells such as {marked[0][:40]} were removed. "
            "If they are text, give --quoting none."
        )
    return whole_column or as_excel_does


def _parse(text: str, delimiter: str, quoted: bool, limit: int | None = None) -> _Grid:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    top = text[:10_000].splitlines()[:5]
    padded = delimiter in ",;" and delimiter in "".join(top[:1]) and not re.search(rf"{delimiter}\S", "\n".join(top))
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)  # a, "b"
    grid, line = _Grid(), 1
    try:
        for row in islice(reader, limit):
            if "".join(row).strip():
                grid.rows.append(tuple(row))
                grid.lines.append(line)
            line = reader.line_num + 1
    except csv.Error:
        grid.fault = (
            f"line {line:,}: a quote opens a cell and doesn't close it at the cell's end. "
            "Mend the line, or give --quoting none if quotes are part of the text."
        )
    return grid


def _squared(grid: _Grid, reading: Reading, begins_with_quote: bool) -> _Grid:
    """Find the header and check each row's width against it. Empty cells past the last column do no harm."""
    if not grid.rows:
        return grid
    rows, header = grid.rows, find_header(grid.rows, grid.lines, reading)
    grid.header, body = header, rows[header + 1 :]
    width = len(rows[max(header, 0)])
    if begins_with_quote and header >= 0 and all(len(row) == width + 1 for row in body) and any(r[-1] for r in body):
        rows[header], width = ("", *rows[header]), width + 1  # R writes no name above its row names
    named = width - next(i for i, cell in enumerate(reversed(rows[max(header, 0)])) if cell.strip())
    for i in range(header + 1, len(rows)):
        if len(rows[i]) == width:
            continue
        if len(rows[i]) < named or filled(rows[i][width:]):
            grid.fault = (
                f"line {grid.lines[i]:,}: the row has {len(rows[i])} cells and the header has {width}. "
                "Mend the line, or if the file is whole, give --delimiter, --quoting or --header-row."
            )
            break
        rows[i], grid.uneven = (rows[i] + ("",) * width)[:width], True
    return grid
