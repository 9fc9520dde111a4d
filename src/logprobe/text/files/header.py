"""Find the header among the first rows of a grid, and turn the rest into columns."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import pandas as pd

from logprobe.errors import LogprobeError, warn
from logprobe.files.columns import folded, is_usual_name
from logprobe.text.files.table import Reading, column_of

Row = Sequence[Any]

FIRST_ROWS = 100  # a header is looked for among these


def filled(row: Row) -> int:
    return sum(cell is not None and not (isinstance(cell, str) and not cell.strip()) for cell in row)


def row_with_names(rows: Sequence[Row], named: tuple[Any, ...]) -> int | None:
    """The first row that holds the most of the named columns, if any holds one."""
    wanted = set(map(folded, named))
    counts = [len(wanted & set(map(folded, row))) for row in rows[:FIRST_ROWS]]
    return counts.index(max(counts)) if any(counts) else None


def find_header(rows: Sequence[Row], numbers: Sequence[int], reading: Reading) -> int:
    """The header's index, or -1 if there is none. A title above it has few cells beside the rows below."""
    if reading.header_row is not None:
        return next((i for i, number in enumerate(numbers) if number >= reading.header_row), len(rows) - 1) - (
            reading.header_row == 0
        )
    counts = [filled(row) for row in rows[:FIRST_ROWS]]
    usual = max(Counter(counts).items(), key=lambda seen: (seen[1], seen[0]))[0]
    by_shape = next(
        i
        for i, count in enumerate(counts)
        if (2 * count > usual and not str(rows[i][0]).startswith("# "))
        or any(map(is_usual_name, rows[i]))
        or i == len(counts) - 1
    )
    by_name = row_with_names(rows, reading.named)
    # A name that turns up far down, after rows like its own, is a word of the data and not a header.
    found = by_name if by_name is not None and by_name - by_shape < 8 else by_shape
    # A title may hold a column's name, or fill several cells. Then a fuller row with such a name follows it.
    below = range(found + 1, min(found + 4, len(counts))) if counts[found] < usual else ()
    return next((i for i in below if counts[i] >= usual and _names_columns(rows[i], reading.named)), found)


def _names_columns(row: Row, named: tuple[Any, ...]) -> bool:
    names = [str(cell) for cell in row if filled([cell])]
    has_name = set(map(folded, named)) <= set(map(folded, names)) if named else any(map(is_usual_name, names))
    return has_name and all(any(map(str.isalpha, name)) for name in names)


def frame_of(rows: Sequence[Row], header: int, source: str, reading: Reading) -> pd.DataFrame:
    """The rows below the header, which are all as wide as it is. A column without a name is called column_N."""
    body = rows[header + 1 :]
    names = rows[header] if header >= 0 else [None] * len(rows[0])
    if header > 0 and reading.header_row is None and row_with_names([names], reading.named) is None:
        title = next(cell for cell in rows[0] if filled([cell]))
        warn(f"{source}: {str(title)[:60]!r} was taken for a title above the header. If it is not, give --header-row.")
    columns: dict[str, pd.Series] = {}
    for i, cell in enumerate(names):
        values = [row[i] for row in body]
        if not filled([cell]) and not filled(values):
            continue
        if (name := str(cell).strip()) in columns and folded(name) in map(folded, reading.named):
            raise LogprobeError(f"{source} has two columns called {name!r}. Rename one, or ask for '{name}_{i + 1}'.")
        columns[column_name(cell, i + 1, columns)] = column_of(values, source)
    return pd.DataFrame(columns)


def column_name(cell: Any, number: int, taken: Container[str]) -> str:
    name = str(cell).strip() if filled([cell]) else f"column_{number}"
    while name in taken:
        name = f"{name}_{number}"
    return name
