"""The results of Ibex and PCIbex, whose comments name the columns, and rename some of them as the file goes on."""

import re

from logprobe.io.columns import fold_name
from logprobe.io.field.recognising import IBEX
from logprobe.io.field.rows import Rows
from logprobe.io.table import Presets, Table

_COLUMN = re.compile(r"#\s+(?:Col\. )?(\d{1,5})[.:] (.*?)\.?")
_LINE_OF_GROUP = re.compile(r"# Line \d+:")
_AFRESH = re.compile(r"# (Columns below this comment|The lines below this comment)")
_ESCAPES = {"%2C": ",", "%0A": "\n", "%0D": "\r", "%22": '"', "%25": "%"}
_ESCAPE = re.compile("|".join(_ESCAPES))


def read(text: str, name: str) -> Table:
    rows = Rows(name)
    headers: list[dict[int, str]] = [{}]  # several if the rows come in groups, each line with its own columns
    turn = 0
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith(("#", '"#')):
            comment = line.rstrip(", ").strip('"')  # a spreadsheet pads it with empty cells
            if _AFRESH.match(comment):
                headers = [{}]
                turn = 0
            elif _LINE_OF_GROUP.match(comment) and headers[-1]:
                headers.append({})
            elif column := _COLUMN.fullmatch(comment):
                headers[-1][int(column[1])] = column[2]
        elif line.strip(", \t"):
            rows.add(number, _cells(line, headers[turn % len(headers)], number, rows))
            turn += 1
    names = dict.fromkeys(name for cells in rows.cells for name in cells)
    sentences = [name for name in names if re.fullmatch(r"sentence( \(or sentence md5\))?", fold_name(name))]
    return rows.table(Presets(IBEX, next(iter(sentences), None)))


def _cells(line: str, header: dict[int, str], number: int, rows: Rows) -> dict[str, str | None]:
    """When later rows have fewer columns, the comments name only the new last one."""
    cells: dict[str, str | None] = {}
    for place, typed in enumerate(line.split(","), 1):
        name = header.get(place)
        if name is None and typed.strip():
            raise rows.fault(number, f"no comment above names column {place}", "Give the file as Ibex wrote it.")
        if name is not None and (typed or name not in cells):
            if name in cells:
                name = f"{name} ({place})"
            cells[name] = None if typed in ("NULL", "") else _ESCAPE.sub(lambda found: _ESCAPES[found[0]], typed)
    return cells
