"""The rows of csv and tsv, which may span lines."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from logprobe.corpus.files.record import Layout, Reading, Record, too_long
from logprobe.errors import LogprobeError
from logprobe.files.columns import find_column, folded
from logprobe.text.files.delimited import DELIMITERS, allow_long_cells
from logprobe.text.files.header import FIRST_ROWS, column_name, filled

_TAB_CELL = rb'(?:"(?:[^"]|"")*+"|[^"\t]*+)'
_WELL_QUOTED = re.compile(_TAB_CELL + rb"(?:\t" + _TAB_CELL + rb")*+")
_OVERRUN = 4  # a quote that stays open for this many times max_bytes is taken for a stray one
_WITNESSES = 200


def with_header(layout: Layout, lines: Iterable[Record], usual: str, reading: Reading, name: str) -> Layout:
    """The header is the first line that has the text column, under the suffix's `usual` delimiter or another."""
    allow_long_cells()
    first: list[str] = []
    widest: Counter[str] = Counter()  # under each delimiter, of the lines so far
    for line in islice(lines, FIRST_ROWS):
        if line.fault:
            break
        text = line.raw.decode(reading.encoding or "utf-8", "replace")
        options = [(_cells(text, delimiter), delimiter) for delimiter in dict.fromkeys(usual + DELIMITERS)]
        for cells, delimiter in options:
            # What is above a header is a title. After a row as wide as its own, the name is a word of the data.
            if folded(reading.column) in map(folded, cells) and filled(cells) > widest[delimiter]:
                is_quoted = delimiter != "\t" or '"' in text
                return replace(
                    layout,
                    column=find_column([cell.strip() for cell in cells], reading.column, name),
                    offset=line.offset + line.size,
                    line=(line.line or 0) + 1,
                    header=_names(cells),
                    delimiter=delimiter,
                    quoted=is_quoted if reading.quoting is None else reading.quoting == "standard",
                )
            if not text.startswith(("# ", "sep=")):
                widest[delimiter] = max(widest[delimiter], filled(cells))
        first = first or max((cells for cells, _ in options), key=len)
    if first:
        try:
            find_column(first, reading.column, name)
        except LogprobeError as error:
            raise LogprobeError(f"{error} Name the text column with --column.") from None
    return replace(layout, delimiter=usual)  # an empty file, or one that is damaged from its start


def quotes_enclose(lines: Iterable[Record], layout: Layout, reading: Reading) -> bool:
    """Tabs come with or without quoting. A row speaks for it if it needs its quotes, and against if they are astray."""
    votes: Counter[bool] = Counter()
    rows = (row for row in rows_of(lines, replace(layout, quoted=True), reading) if b'"' in row.raw)
    for row in islice(rows, _WITNESSES):
        if row.fault or not _WELL_QUOTED.fullmatch(row.raw.rstrip(b"\r\n")):
            votes[False] += 1
        elif re.search('["\t\n\r]', "".join(row.cells)):
            votes[True] += 1
    return votes[True] > votes[False]


def rows_of(lines: Iterable[Record], layout: Layout, reading: Reading) -> Iterator[Record]:
    """A stray quote costs only its own line: the lines that it swallowed are read again."""
    allow_long_cells()
    source, encoding = iter(lines), reading.encoding or "utf-8"
    again: deque[Record] = deque()
    taken: list[Record] = []

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(source, None)):
            taken.append(line)
            if line.fault or line.offset - taken[0].offset > _OVERRUN * reading.max_bytes:
                raise csv.Error
            yield line.raw.decode(encoding, "surrogateescape")

    quoting: Any = csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=layout.delimiter or ",", quoting=quoting, strict=True):
                if any(map(str.strip, cells)):
                    yield _row(taken, cells, len(layout.header), reading.max_bytes)
                taken.clear()
            return
        except csv.Error as error:
            if taken[-1].fault and taken[-1].size <= reading.max_bytes:  # the stream ends inside this row
                yield replace(_joined(taken), fault=taken[-1].fault)
            else:
                why = "a carriage return is in a cell without quotes" if "new-line" in str(error) else None
                why = why or "a quote opens a cell and doesn't close it at the cell's end"
                yield replace(taken[0], fault=taken[0].fault or why)
                again.extendleft(reversed(taken[1:]))
            taken.clear()


def _row(lines: list[Record], cells: list[str], width: int, limit: int) -> Record:
    row = _joined(lines)
    row.fault, row.cells = too_long(row.size, limit), cells
    if not row.fault and (len(cells) < width or any(map(str.strip, cells[width:]))):
        row.fault = f"the row has {len(cells)} cells and the header has {width}"
    return row


def _joined(lines: list[Record]) -> Record:
    return Record(lines[0].offset, lines[0].line, sum(line.size for line in lines), b"".join(x.raw for x in lines))


def _cells(text: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=delimiter))
    except csv.Error:
        return []


def _names(cells: list[str]) -> tuple[str, ...]:
    """Empty cells at the end of the header are not columns."""
    names: list[str] = []
    for i, cell in enumerate(cells[: max(i for i, cell in enumerate(cells) if cell.strip()) + 1], 1):
        names.append(column_name(cell, i, names))
    return tuple(names)
