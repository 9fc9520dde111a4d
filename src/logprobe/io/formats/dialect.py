"""Find out how a csv or tsv file was saved: its delimiter, its quoting, and any title above its header.

A sample is read in each plausible way, and the way with the fewest faults wins. Other sniffers merge rows on real
files.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from logprobe.core.errors import LogprobeError, Place
from logprobe.io import limits
from logprobe.io.formats.delimited import cells_as_typed, fit_to_header, parse_rows
from logprobe.io.formats.header import FIRST_ROWS, find_header, find_row_with_names, name_columns
from logprobe.io.names import suffix_of
from logprobe.io.options import ReadOptions
from logprobe.io.record import Fault, Layout, Record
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


def find_dialect(source: Source, layout: Layout, options: ReadOptions, usual: str) -> Layout:
    """Return the layout of a delimited file. `usual` is the delimiter that its suffix suggests."""
    layout = replace(layout, format="csv", delimiter=options.delimiter)
    lines = _sample_lines(source, layout, options, first_line=options.header_row or 1)
    if lines and (declared := _DECLARED.match(lines[0].raw)):
        layout = replace(layout, delimiter=options.delimiter or declared[1].decode())
        lines = lines[1:]
    is_guessed = layout.delimiter is None
    if is_guessed:
        layout = replace(layout, delimiter=_choose_delimiter(lines, layout, options, usual))
    layout = replace(layout, padded=_is_padded(lines, layout))
    if options.quoting == "none":
        best = _try_layout(lines, layout, options, source.name)
    else:
        best = _choose_quoting(
            lines + _sample_later_quotes(source, layout, options, lines), layout, options, source.name
        )

    layout = replace(best.layout, quoted_columns=_quoted_columns(best))
    if is_guessed and len(layout.header) == 1:  # then a comma further down is text too
        layout = replace(layout, delimiter=_NO_DELIMITER, padded=False)
    ends_with_return = [line.raw.endswith(b"\r") for line in lines]
    if not any(ends_with_return) or (best.n_faults and not ends_with_return[0]):
        layout = replace(layout, newline="\n")  # so that a stray CR spoils its row, and doesn't cut it short
    return layout


def find_dialect_if_table(source: Source, layout: Layout, options: ReadOptions, head: bytes) -> Layout | None:
    """Return a layout if a file that may be plain text names the column in its first line, and the rest fit that."""
    if options.delimiter or options.header_row is not None:
        return find_dialect(source, layout, options, "\t")
    first = next(iter(head.strip().splitlines()), b"").decode(line_encoding(layout.encoding), "replace")
    if options.split or find_row_with_names([re.split(f'[{_DELIMITERS}"]', first)], options.named) is None:
        return None
    try:
        table = find_dialect(source, layout, options, "\t")
    except LogprobeError:
        return None
    rows = list(fit_to_header(islice(parse_rows(read_lines(source, table, options), table, None), FIRST_ROWS), table))
    n_faults = sum(row.fault is not None for row in rows)
    if find_row_with_names([table.header], options.named) is None or 10 * n_faults >= len(rows):
        return None
    if len(table.header) == 1 and table.header != options.named:  # a heading
        return None
    if table.header == ("text",) and suffix_of(source.url) == ".txt":
        return None
    if table.delimiter == "\t":
        return table
    wording = (
        "{file} was read as a table, because its first line names the column {name!r}. "
        "If it is plain text, give split=, or another name with column=."
    )
    return table.with_note(wording, kind="read as a table", option="split", file=source.name, name=options.named[0])


def _sample_lines(source: Source, layout: Layout, options: ReadOptions, first_line: int = 1) -> list[Record]:
    """Return the first lines, and if a quote is open after them, some more."""
    lines: list[Record] = []
    n_bytes = n_quotes = 0
    for line in islice(read_lines(source, layout, options), first_line - 1, None):
        lines.append(line)
        n_bytes += line.size
        n_quotes += line.raw.count(b'"')
        room = 1 + 3 * (n_quotes % 2)
        if len(lines) > 1 and (n_bytes > room * SAMPLE_BYTES or len(lines) > room * _SAMPLE_LINES):
            break
    return lines


def _sample_later_quotes(source: Source, layout: Layout, options: ReadOptions, lines: list[Record]) -> list[Record]:
    """Return the lines below the sample that could settle the quoting: R's escapes, and with tabs any quotes."""
    if not lines:
        return []
    rest = replace(layout, offset=lines[-1].offset + lines[-1].size)
    wants_quotes = layout.delimiter == "\t" and options.quoting is None
    wants_escape = not any(b'\\"' in line.raw for line in lines)
    wants_escape = wants_escape and skip_to(source, rest, lambda chunk: b'\\"' in chunk) is not None
    start = skip_to(source, rest, lambda chunk: b'"' in chunk) if wants_quotes or wants_escape else None
    if start is None:
        return []
    found: list[Record] = []
    n_bytes = 0
    for run in _quoted_runs(read_lines(source, start, options)):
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
    """Yield each line that has a quote, with the lines after it for as long as a quote is open."""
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


def _choose_delimiter(lines: list[Record], layout: Layout, options: ReadOptions, usual: str) -> str:
    """Return the delimiter that gives a header with the named columns, and then the most rows as wide as that."""
    lines = [line for line in lines if line.size < SAMPLE_BYTES]

    def merit(delimiter: str, quoted: bool) -> tuple[bool, float]:
        tried = replace(layout, delimiter=delimiter, quoted=quoted)
        records = list(islice(parse_rows(lines, replace(tried, padded=_is_padded(lines, tried)), None), FIRST_ROWS))
        rows = [record.cells[: limits.MAX_COLUMNS + 1] for record in records if record.cells]
        if not rows:
            return False, 0
        header = max(0, find_header(rows, options))
        width = len(rows[header])
        n_rest = len(records) - header
        alike = sum(len(row) == width for row in rows[header:]) / n_rest
        is_named = find_row_with_names([rows[header]], options.named) is not None
        if width == 1:  # any delimiter that doesn't occur gives that, so it is the last resort
            return is_named, 0.01 * alike
        return is_named, (0.5 + alike) / (1 + header / n_rest)

    candidates = dict.fromkeys(usual + _DELIMITERS)
    return max(candidates, key=lambda delimiter: max(merit(delimiter, True), merit(delimiter, False)))


def _is_padded(lines: list[Record], layout: Layout) -> bool:
    """Say whether a space follows each delimiter, as in: a, "b"."""
    if not lines or layout.delimiter not in (",", ";"):
        return False
    delimiter = layout.delimiter.encode()
    top = b"".join(line.raw[:10_000] for line in lines[:5])
    return delimiter in lines[0].raw and not re.search(delimiter + rb"\S", top)


def _try_layout(lines: list[Record], layout: Layout, options: ReadOptions, name: str) -> _Trial:
    records = list(parse_rows(lines, layout, None))
    parsed = [record for record in records if record.cells]
    if not parsed:  # the file is empty, or bad from its start
        return _Trial(layout, None, [], len(records), False)

    rows = [record.cells for record in parsed]
    index = find_header([row[: limits.MAX_COLUMNS + 1] for row in rows[:FIRST_ROWS]], options)
    header = parsed[index] if index >= 0 else None
    body = [record for record in records if header is None or record.offset > header.offset]
    if header and header.fault:
        # The fix is our own wording, in which the command line spells options as flags.
        wording = "The header of {file} is {why}. " + header.fault.fix
        raise LogprobeError(wording, kind="bad header", file=name, why=header.fault.reason)
    if (
        header
        and records[0].fault
        and not records[0].cells
        and find_row_with_names([header.cells], options.named) is None
    ):
        return _Trial(layout, None, [], len(records), False)  # the true header is the bad line, and says so
    if header and _has_row_names(header, parsed[index + 1 :]):
        rows[index] = ["", *header.cells]
    if header:
        rows[index] = _without_empty_end(rows[index], max(map(len, rows[index + 1 :]), default=0))

    layout = name_columns(layout, rows, index, options, name)
    if header:
        n_lines = len(header.raw.splitlines())
        layout = replace(layout, offset=header.offset + header.size, line=(header.line or 0) + n_lines)
    else:
        layout = replace(layout, offset=records[0].offset, line=records[0].line or 1)
    is_uneven = any(len(row) != len(layout.header) for row in rows[index + 1 :])
    good = [row for row in fit_to_header(body, layout) if not row.fault]
    n_faults = len(body) - len(good)
    return _Trial(layout, header, good, n_faults, is_uneven)


def _has_row_names(header: Record, body: list[Record]) -> bool:
    """Say whether rows begin with R's names, which have no header. A delimiter at each line's end looks alike."""
    are_wider = all(len(row.cells) == len(header.cells) + 1 for row in body)
    has_last_cell = any(row.cells[-1] or row.raw.rstrip().endswith(b'""') for row in body)
    return header.raw.startswith(b'"') and are_wider and has_last_cell


def _without_empty_end(header: list[str], widest: int) -> list[str]:
    """Cut stray delimiters off a header. Each row is filled up to its width, which thousands would make costly."""
    n_named = len(header) - next(i for i, cell in enumerate(reversed(header)) if cell.strip())
    return header[: max(n_named, widest) + _MOST_UNNAMED]


def _choose_quoting(lines: list[Record], layout: Layout, options: ReadOptions, name: str) -> _Trial:
    """Return the best trial. Commas and semicolons come with standard quoting, but with tabs the cells must tell."""
    is_standard = options.quoting == "standard" or layout.delimiter != "\t"
    if not any(b'"' in line.raw for line in lines):
        n_blank = next((i for i, line in enumerate(lines) if line.raw.strip(b" \r\n\t,;|")), len(lines))
        return _try_layout(lines[: 10 * FIRST_ROWS + n_blank], replace(layout, quoted=is_standard), options, name)
    quoted = _try_layout(lines, replace(layout, quoted=True), options, name)
    if quoted.n_faults and any(b'\\"' in line.raw for line in lines):
        escaped = _try_layout(lines, replace(layout, quoted=True, escaped=True), options, name)
        quoted = min(quoted, escaped, key=lambda trial: trial.n_faults)
    if is_standard:
        return quoted

    bare = _try_layout(lines, layout, options, name)
    is_neater = bare.is_uneven and not (quoted.is_uneven or quoted.n_faults)
    has_quoted_header = bare.header is not None and any(map(_QUOTED.fullmatch, bare.header.cells))
    if quoted.n_faults < bare.n_faults or is_neater or has_quoted_header:
        return quoted
    if not quoted.n_faults and len(quoted.rows) < len(bare.rows) and len(bare.layout.header) == 1:
        if any(b'""' in row.raw for row in quoted.rows):
            return quoted
        if options.as_typed:
            return bare
        line = next(row.line or 1 for row in quoted.rows if len(row.raw.splitlines()) > 1)
        fault = Fault(
            "a quote opens here, and closes on a later line",
            "If it encloses one cell, give quoting=standard. "
            "If each line is a text, and the quotes are part of them, give quoting=none.",
        )
        raise fault.at(Place("line", line, name), "ambiguous quotes", "quoting")
    if quoted.n_faults > bare.n_faults or len(bare.rows) != len(quoted.rows) or bare.cells == quoted.cells:
        return bare
    return _choose_by_pattern(bare, quoted, name)


def _choose_by_pattern(bare: _Trial, quoted: _Trial, name: str) -> _Trial:
    """Take quotes to enclose cells if they follow the pattern of a program that adds them."""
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
    wording = "{file}: the quotes around cells such as {cell} were removed. If they are text, give quoting=none."
    layout = quoted.layout.with_note(wording, kind="quotes removed", option="quoting", file=name, cell=marked[0][:40])
    return replace(quoted, layout=layout)


def _quoted_columns(trial: _Trial) -> tuple[str, ...]:
    """Return the columns in which every cell but a bare NA has quotes, and some cell has them without need."""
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
