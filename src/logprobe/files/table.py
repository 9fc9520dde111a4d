"""A table as it was read, which knows where each row came from."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from logprobe.files.formulas import Suite
from logprobe.files.record import Doubt, Place

_DTYPES = {str: "str", int: "Int64", float: "float64", bool: "boolean"}


@dataclass(frozen=True)
class Origin:
    """Where a run of rows stands in its file."""

    file: str
    unit: str
    numbers: Sequence[int]
    first: int = 0  # its first row in the table


@dataclass(frozen=True)
class Presets:
    """What a file's format says about its columns. The user's options take their place."""

    format: str  # as a message names it
    column: str | None
    group: tuple[str, ...] = ()
    order: str | None = None
    gaps: list[str | None] | None = None  # what is written before each row's word; None if the file doesn't say
    suites: tuple[Suite, ...] = ()  # of SyntaxGym: one for each file


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    origins: list[Origin]
    doubts: list[tuple[int, Doubt]] = field(default_factory=list)  # each after its row
    plain: bool = False  # made from plain text, which is in the column "text"
    paths: tuple[str, ...] = ()  # the files that were read
    file_column: str | None = None  # names each row's file, if there were several
    assumed_header: bool = False  # the file doesn't say that its first row is one, and nor did the user
    hides_formats: bool = False  # see Layout
    has_cells: bool = False  # it was typed into a grid, where a line break at a cell's edge can't be seen
    presets: Presets | None = None

    @property
    def name(self) -> str:
        return self.origins[0].file

    def place(self, row: int) -> Place:
        origin = self.origins[bisect_right(self.origins, row, key=lambda each: each.first) - 1]
        return Place(origin.file, origin.unit, origin.numbers[row - origin.first])


def column_of(values: Sequence[Any]) -> pd.Series:
    """Values of one simple type get its nullable dtype, so that 7 beside a gap is not 7.0. Others stay as they are."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 and (dtype := _DTYPES.get(kinds.pop())):
        try:
            return pd.Series(values, dtype=dtype)
        except (OverflowError, TypeError):  # an id of more than 64 bits
            pass
    return pd.Series(np.fromiter(values, object, len(values)), dtype=object)


def renumbered(frame: pd.DataFrame) -> pd.DataFrame:
    """Rows numbered from 0. An index with a name is the user's data, and becomes a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named:
        frame = frame.reset_index(named)
    return frame.reset_index(drop=True)
