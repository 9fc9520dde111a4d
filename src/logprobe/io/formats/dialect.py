"""How a csv or tsv file was saved: its delimiter, its quoting, and any title above its header."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from logprobe.core.errors import LogprobeError
from logprobe.io import limits
from logprobe.io.formats.delimited import cells_as_typed, rows_in, under_header
from logprobe.io.formats.header import FIRST_ROWS, find_header, row_with_names, with_header
from logprobe.io.names import suffix_of
from logprobe.io.options import ReadOptions
from logprobe.io.record import Layout, Record
from logprobe.io.sources import Source
from logprobe.io.streams import line_encoding, read_lines, skip_to

SAMPLE_BYTES = 1 << 20
_SAMPLE_LINES = 10_000
_LONGEST_RUN = 200  # lines, after which an open quote is taken for a stray one
_NO_DELIMITER = "\x1f"
_MOST_UNNAMED = 100  # columns at a header's end that no row of the sample reaches
_DELIMITERS = ",\t;|"
_DECLARED = re.compile(rb'"?sep=([ -~\t])"?[\r\n]')  # Excel's first line
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class _Trial:
    """A sample of the file, read in one way."""

    layout: Layout
    header: Record | None
    rows: list[Record]  # the good ones below it
    n_faults: int
    is_uneven: bool  # empty cells had to be added to a row, or dropped

    @property
    def cells(self) -> list[list[str]]:
        return [row.cells for row in self.rows]


def layout_of(source: Source, layout: Layout, reading: ReadOptions, usual: str) -> Layout:
    """`usual` is the delimiter that the file's suffix suggests."""
    layout = replace(layout, format="csv", delimiter=reading.delimiter)
    lines = _sample(source, layout, reading, first_line=reading.header_row or 1)
    if lines and (declared := _DECLARED.match(lines[0].raw)):
        layout = replace(layout, delimiter=reading.delimiter or declared[1].decode())
        lines = lines[1:]
    is_guessed = layout.delimiter is None
    if is_guessed:
        layout = replace(layout, delimiter=_delimiter(lines, layout, reading, usual))
    layout = replace(layout, padded=_is_padded(lines, layout))
    if reading.quoting == "none":
        best = _trial(lines, layout, reading, source.name)
    else:
        best = _best_trial(lines + _later_quotes(source, layout, reading, lines), layout, reading, source.name)

    layout = replace(best.layout, quoted_columns=_quoted_columns(best))
    if is_guessed and len(layout.header) == 1:  # then a comma further down is text too
        layout = replace(layout, delimiter=_NO_DELIMITER, padded=False)
    ends_with_return = [line.raw.endswith(b"\r") for line in lines]
    if not any(ends_with_return) or (best.n_faults and not ends_with_return[0]):
        layout = replace(layout, newline="\n")  # so that a stray CR spoils its row, and doesn't cut it short
    return layout


def layout_if_table(source: Source, layout: Layout, reading: ReadOptions, head: bytes) -> Layout | None:
    """For a file that may be plain text. It is a table if its first line names the column, and the rest fit that."""
    if reading.delimiter or reading.header_row is not None:
        return layout_of(source, layout, reading, "\t")
    first = next(iter(head.strip().splitlines()), b"").decode(line_encoding(layout.encoding), "replace")
    if reading.split or row_with_names([re.split(f'[{_DELIMITERS}"]', first)], reading.named) is None:
        return None
    try:
        table = layout_of(source, layout, reading, "\t")
    except LogprobeError:
        return None
    rows = list(under_header(islice(rows_in(read_lines(source, table, reading), table, None), FIRST_ROWS), table))
    n_faults = sum(row.fault is not None for row in rows)
    if row_with_names([table.header], reading.named) is None or 10 * n_faults >= len(rows):
        return None
    if len(table.header) == 1 and table.header != reading.named:  # a heading
        return None
    if table.header == ("text",) and suffix_of(source.url) == ".txt":
        return None
    if table.delimiter == "\t":
        return table
    note = (
        f"{source.name} was read as a table, because its first line names the column {reading.named[0]!r}. "
        "If it is plain text, give split=, or another name with column=."
    )
    return replace(table, notes=(*table.notes, note))


def _sample(source: Source, layout: Layout, reading: ReadOptions, first_line: int = 1) -> list[Record]:
    """The first lines, and if a quote is open after them, some more."""
    lines: list[Record] = []
    n_bytes = n_quotes = 0
    for line in islice(read_lines(source, layout, reading), first_line - 1, None):
        lines.append(line)
        n_bytes += line.size
        n_quotes += line.raw.count(b'"')
        room = 1 + 3 * (n_quotes % 2)
        if len(lines) > 1 and (n_bytes > room * SAMPLE_BYTES or len(lines) > room * _SAMPLE_LINES):
            break
    return lines


def _later_quotes(source: Source, layout: Layout, reading: ReadOptions, lines: list[Record]) -> list[Record]:
    """The rows below the sample that could settle the quoting: with tabs, those that have quotes; and R's escapes."""
    if not lines:
        return []
    rest = replace(layout, offset=lines[-1].offset + lines[-1].size)
    wants_quotes = layout.delimiter == "\t" and reading.quoting is None
    wants_escape = not any(b'\\"' in line.raw for line in lines)
    wants_escape = wants_escape and skip_to(source, rest, lambda chunk: b'\\"' in chunk) is not None
    start = skip_to(source, rest, lambda chunk: b'"' in chunk) if wants_quotes or wants_escape else None
    if start is None:
        return []
    found: list[Record] = []
    n_bytes = 0
    for run in _quoted_runs(read_lines(source, start, reading)):
        has_escape = any(b'\\"' in line.raw for line in run)
        if wants_quotes or has_escape:
            found += run
            n_bytes += sum(line.size for line in run)
        wants_escape = wants_escape and not has_escape
        wants_quotes = wants_quotes and len(found) < _SAMPLE_LINES and n_bytes < 8 * SAMPLE_BYTES
        if not (wants_quotes or wants_escape):
            break
    return found


def _quoted_runs(lines: Iterable[Record]) -> Iterator[list[Record]]:
    """Each line that has a quote, with those after it for as long as one is open."""
    run: list[Record] = []
    n_quotes = 0
    for line in lines:
        if not run and b'"' not in line.raw:
            continue
        run.append(line)
        n_quotes += line.raw.count(b'"') - line.raw.count(b'\\"')
        if n_quotes % 2 == 0 or len(run) > _LONGEST_RUN:
            yield run
            run = []
            n_quotes = 0
    if run:
        yield run


def _delimiter(lines: list[Record], layout: Layout, reading: ReadOptions, usual: str) -> str:
    """The one that gives a header with the named columns, and then the most rows as wide as that header."""
    lines = [line for line in lines if line.size < SAMPLE_BYTES]

    def merit(delimiter: str, quoted: bool) -> tuple[bool, float]:
        tried = replace(layout, delimiter=delimiter, quoted=quoted)
        records = list(islice(rows_in(lines, replace(tried, padded=_is_padded(lines, tried)), None), FIRST_ROWS))
        rows = [record.cells[: limits.MAX_COLUMNS + 1] for record in records if record.cells]
        if not rows:
            return False, 0
        header = max(0, find_header(rows, reading))
        width = len(rows[header])
        n_rest = len(records) - header
        alike = sum(len(row) == width for row in rows[header:]) / n_rest
        is_named = row_with_names([rows[header]], reading.named) is not None
        if width == 1:  # any delimiter that doesn't occur gives that, so it is the last resort
            return is_named, 0.01 * alike
        return is_named, (0.5 + alike) / (1 + header / n_rest)

    candidates = dict.fromkeys(usual + _DELIMITERS)
    return max(candidates, key=lambda delimiter: max(merit(delimiter, True), merit(delimiter, False)))


def _is_padded(lines: list[Record], layout: Layout) -> bool:
    """As in: a, "b"."""
    if not lines or layout.delimiter not in (",", ";"):
        return False
    delimiter = layout.delimiter.encode()
    top = b"".join(line.raw[:10_000] for line in lines[:5])
    return delimiter in lines[0].raw and not re.search(delimiter + rb"\S", top)


def _trial(lines: list[Record], layout: Layout, reading: ReadOptions, name: str) -> _Trial:
    records = list(rows_in(lines, layout, None))
    parsed = [record for record in records if record.cells]
    if not parsed:  # the file is empty, or bad from its start
        return _Trial(layout, None, [], len(records), False)

    rows = [record.cells for record in parsed]
    index = find_header([row[: limits.MAX_COLUMNS + 1] for row in rows[:FIRST_ROWS]], reading)
    header = parsed[index] if index >= 0 else None
    body = [record for record in records if header is None or record.offset > header.offset]
    if header and header.fault:
        raise LogprobeError(f"The header of {name} is {header.fault.reason}. {header.fault.fix}")
    if header and records[0].fault and not records[0].cells and row_with_names([header.cells], reading.named) is None:
        return _Trial(layout, None, [], len(records), False)  # the true header is the bad line, and says so
    if header and _has_row_names(header, parsed[index + 1 :]):
        rows[index] = ["", *header.cells]
    if header:
        rows[index] = _without_empty_end(rows[index], max(map(len, rows[index + 1 :]), default=0))

    layout = with_header(layout, rows, index, reading, name)
    if header:
        n_lines = len(header.raw.splitlines())
        layout = replace(layout, offset=header.offset + header.size, line=(header.line or 0) + n_lines)
    else:
        layout = replace(layout, offset=records[0].offset, line=records[0].line or 1)
    is_uneven = any(len(row) != len(layout.header) for row in rows[index + 1 :])
    good = [row for row in under_header(body, layout) if not row.fault]
    n_faults = len(body) - len(good)
    return _Trial(layout, header, good, n_faults, is_uneven)


def _has_row_names(header: Record, body: list[Record]) -> bool:
    """R writes no name above them. A delimiter at the end of each line would make rows as wide."""
    are_wider = all(len(row.cells) == len(header.cells) + 1 for row in body)
    has_last_cell = any(row.cells[-1] or row.raw.rstrip().endswith(b'""') for row in body)
    return header.raw.startswith(b'"') and are_wider and has_last_cell


def _without_empty_end(header: list[str], widest: int) -> list[str]:
    """Each row is filled up to the header's width, which thousands of stray commas would make dear."""
    n_named = len(header) - next(i for i, cell in enumerate(reversed(header)) if cell.strip())
    return header[: max(n_named, widest) + _MOST_UNNAMED]


def _best_trial(lines: list[Record], layout: Layout, reading: ReadOptions, name: str) -> _Trial:
    """Commas and semicolons come with standard quoting. Tabs come with or without it, so the cells must tell."""
    is_standard = reading.quoting == "standard" or layout.delimiter != "\t"
    if not any(b'"' in line.raw for line in lines):
        return _trial(lines[: 10 * FIRST_ROWS + _n_blank(lines)], replace(layout, quoted=is_standard), reading, name)
    quoted = _trial(lines, replace(layout, quoted=True), reading, name)
    if quoted.n_faults and any(b'\\"' in line.raw for line in lines):
        escaped = _trial(lines, replace(layout, quoted=True, escaped=True), reading, name)
        quoted = min(quoted, escaped, key=lambda trial: trial.n_faults)
    if is_standard:
        return quoted

    bare = _trial(lines, layout, reading, name)
    is_neater = bare.is_uneven and not (quoted.is_uneven or quoted.n_faults)
    has_quoted_header = bare.header is not None and any(map(_QUOTED.fullmatch, bare.header.cells))
    if quoted.n_faults < bare.n_faults or is_neater or has_quoted_header:
        return quoted
    if not quoted.n_faults and len(quoted.rows) < len(bare.rows) and len(bare.layout.header) == 1:
        if any(b'""' in row.raw for row in quoted.rows):
            return quoted
        if reading.as_typed:
            return bare
        line = next(row.line for row in quoted.rows if len(row.raw.splitlines()) > 1)
        raise LogprobeError(
            f"{name}, line {line}: a quote opens here, and closes on a later line. If it encloses one cell, give "
            "quoting=standard. If each line is a text, and the quotes are part of them, give quoting=none."
        )
    if quoted.n_faults > bare.n_faults or len(bare.rows) != len(quoted.rows) or bare.cells == quoted.cells:
        return bare
    return _by_pattern(bare, quoted, name)


def _n_blank(lines: list[Record]) -> int:
    """Those at the start that hold no cell."""
    return next((i for i, line in enumerate(lines) if line.raw.strip(b" \r\n\t,;|")), len(lines))


def _by_pattern(bare: _Trial, quoted: _Trial, name: str) -> _Trial:
    """Quotes enclose cells if they follow the pattern of a program that adds them."""
    rows = bare.cells
    marked = [cell for row in rows for cell in row if '"' in cell]
    if quoted.layout.escaped:
        marked = [cell.replace('\\"', '""') for cell in marked]
    if not all(map(_QUOTED.fullmatch, marked)):
        return bare
    if any('""' in cell for cell in marked):
        return quoted
    columns = ([cell for cell in column if cell != "NA"] for column in zip(*rows, strict=True))
    whole_column = any(len(cells) > 1 and all(cell.startswith('"') for cell in cells) for cells in columns)
    as_excel_does = all(("," in cell) == ('"' in cell) for row in rows for cell in row)
    if not (whole_column or as_excel_does):
        return bare
    removed = f"the quotes around cells such as {marked[0][:40]} were removed"
    note = f"{name}: {removed}. If they are text, give quoting=none."
    return replace(quoted, layout=replace(quoted.layout, notes=(*quoted.layout.notes, note)))


def _quoted_columns(trial: _Trial) -> tuple[str, ...]:
    """Those in which every cell but a bare NA has quotes, and some cell has them without need."""
    layout = trial.layout
    if not layout.quoted:
        return ()
    has_quoted_header = trial.header is not None and trial.header.raw.startswith(b'"')
    typed = [cells_as_typed(row, layout) for row in trial.rows[: 10 * FIRST_ROWS]]
    needless = re.compile(rf'"[^"\r\n,{re.escape(layout.delimiter or "")}]+"')
    found = []
    for name, column in zip(layout.header, zip(*typed, strict=False), strict=False):
        strings = [cell for cell in column if cell != "NA"]
        are_quoted = all(cell.startswith('"') for cell in strings)
        if are_quoted and (has_quoted_header or any(map(needless.fullmatch, strings))):
            found.append(name)
    return tuple(found)
