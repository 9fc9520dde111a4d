"""Cells that hold a list of strings, such as a question's choices: a row for each string."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Ints, bounds_of, owners, ranges
from logprobe.core.errors import LogprobeError
from logprobe.io.columns import free_name
from logprobe.io.table import Table, column_of


@dataclass(frozen=True)
class Lists:
    table: Table  # as it was read
    row: Ints  # of that table, for each row of the longer one


def is_strings(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray) and len(cell) > 0 and isinstance(cell[0], str)


def holds_strings(cells: pd.Series) -> bool:
    """Judged by a column's first filled cells."""
    return cells.dtype == object and any(map(is_strings, cells.dropna().iloc[:20]))


def one_row_for_each_string(table: Table, name: Any) -> tuple[Table, Lists]:
    """The column `name` then holds one string, and a new column `choice` its place in its list, from 0."""
    cells = table.frame[name].tolist()
    for number, cell in enumerate(cells):
        if not isinstance(cell, list | tuple | np.ndarray) or not len(cell):
            raise LogprobeError(
                f"{table.place(number)}: {name!r} is not a list of texts, as it is in other rows. Correct it."
            )
    sizes = np.array(list(map(len, cells)))
    row = owners(sizes)
    frame = table.frame.iloc[row].copy()
    frame[name] = column_of([each for cell in cells for each in cell]).array
    frame[free_name("choice", frame.columns)] = ranges(0, sizes)
    if not any(frame.index.names):
        frame = frame.reset_index(drop=True)
    firsts = bounds_of(sizes)
    origins = []
    for origin in table.origins:
        own = sizes[origin.first : origin.first + len(origin.numbers)]
        numbers = np.repeat(np.asarray(origin.numbers), own).tolist()
        origins.append(replace(origin, numbers=numbers, first=int(firsts[origin.first])))
    return replace(table, frame=frame, origins=origins), Lists(table, row)
