"""A table as it was read, which knows where each row came from."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError, Place
from logprobe.io import limits
from logprobe.io.formats.formulas import Suite
from logprobe.io.record import Doubt, Fault

_DTYPES = {str: "str", int: "Int64", float: "float64", bool: "boolean"}


@dataclass(frozen=True)
class Origin:
    """The places in one file of a run of rows."""

    file: str
    unit: str
    numbers: Sequence[int]
    first: int = 0  # its first row in the table


@dataclass(frozen=True)
class Presets:
    """The roles that a file's format gives its columns. The user's options take their place."""

    format: str  # as a message names it
    column: str | None
    group: tuple[str, ...] = ()
    order: str | None = None
    gaps: list[str | None] | None = None  # what is written before each row's word; None if the file doesn't say
    suites: tuple[Suite, ...] = ()  # of SyntaxGym: one for each file


@dataclass(frozen=True)
class Table:
    """The user's rows as a data frame, with what their files say about them."""

    frame: pd.DataFrame
    origins: list[Origin]
    doubts: list[tuple[int, Doubt]] = field(default_factory=list)  # each after its row
    plain: bool = False  # made from plain text, which is in the column "text"
    paths: tuple[str, ...] = ()  # the files that were read
    file_column: str | None = None  # names each row's file, if there were several
    assumed_header: bool = False  # the file doesn't say that its first row is one, and nor did the user
    has_cells: bool = False  # see Layout
    encoding: str | None = None  # of a file of text
    presets: Presets | None = None

    @property
    def name(self) -> str:
        return self.origins[0].file

    def place(self, row: int) -> Place:
        origin = self.origins[bisect_right(self.origins, row, key=lambda each: each.first) - 1]
        return Place(origin.unit, origin.numbers[row - origin.first], origin.file)

    def take(self, rows: Ints) -> "Table":
        """Return some rows, which still know their places. `rows` are sorted, and may repeat."""
        bounds = np.searchsorted(rows, [*(origin.first for origin in self.origins), len(self.frame)]).tolist()
        origins = [
            replace(origin, numbers=np.asarray(origin.numbers)[rows[start:stop] - origin.first].tolist(), first=start)
            for origin, start, stop in zip(self.origins, bounds, bounds[1:], strict=False)
        ]
        doubts = [(new, doubt) for row, doubt in self.doubts for new in range(*np.searchsorted(rows, [row, row + 1]))]
        presets = self.presets
        if presets and presets.gaps:
            presets = replace(presets, gaps=[presets.gaps[row] for row in rows])
        return replace(self, frame=self.frame.iloc[rows], origins=origins, doubts=doubts, presets=presets)


def concatenate(tables: Sequence[Table]) -> Table:
    """Put tables one below the other. The first says what kind of table it is."""
    origins: list[Origin] = []
    doubts: list[tuple[int, Doubt]] = []
    first = 0
    for table in tables:
        origins += [replace(origin, first=first + origin.first) for origin in table.origins]
        doubts += [(first + row, doubt) for row, doubt in table.doubts]
        first += len(table.frame)
    if presets := tables[0].presets:
        each = [table.presets for table in tables if table.presets]
        gaps = presets.gaps and [gap for own in each for gap in own.gaps or ()]
        presets = replace(presets, gaps=gaps, suites=tuple(suite for own in each for suite in own.suites))
    frame = _concatenate_frames([table.frame for table in tables])
    return replace(tables[0], frame=frame, origins=origins, doubts=doubts, presets=presets)


def make_column(values: Sequence[Any]) -> pd.Series:
    """Make a column. Values of one simple type get its nullable dtype, so that 7 beside a gap is not 7.0."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 and (dtype := _DTYPES.get(kinds.pop())):
        try:
            return pd.Series(values, dtype=dtype)
        except (OverflowError, TypeError):  # an id of more than 64 bits
            pass
    return pd.Series(np.fromiter(values, object, len(values)), dtype=object)


def make_frame(records: Sequence[Mapping[Any, Any]]) -> pd.DataFrame:
    keys = dict.fromkeys(chain.from_iterable(records))
    return pd.DataFrame({key: make_column([record.get(key) for record in records]) for key in keys})


def _concatenate_frames(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Stack frames. pandas alone would round whole numbers to floats, and lose a type beside a column of None."""
    stacked = pd.concat(frames, ignore_index=True)
    for name, dtype in stacked.dtypes.items():
        if dtype.kind != "f" and dtype != "object":
            continue
        kinds = {frame[name].dtype.kind for frame in frames if name in frame and frame[name].dtype != object}
        if kinds & {"i", "u"} if dtype.kind == "f" else kinds:
            parts = (frame[name].astype(object) if name in frame else [None] * len(frame) for frame in frames)
            stacked[name] = make_column(
                [None if pd.isna(cell) is True else cell for cell in chain.from_iterable(parts)]
            )
    return stacked


def renumber_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Number the rows from 0. An index with a name is the user's data, and becomes a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named:
        frame = frame.reset_index(named)
    return frame.reset_index(drop=True)


@dataclass
class RowBuilder:
    """The rows of a file in one of the field's formats, which are gathered one by one and then become a table."""

    file: str
    unit: str = "line"
    numbers: list[int] = field(default_factory=list)  # of each row's line, or other unit
    cells: list[dict[str, Any]] = field(default_factory=list)

    def add(self, number: int, cells: dict[str, Any]) -> None:
        self.numbers.append(number)
        self.cells.append(cells)

    def error(self, number: int, reason: str, fix: str) -> LogprobeError:
        return Fault(reason, fix).at(Place(self.unit, number, self.file))

    def build(self, presets: Presets, optional: tuple[str, ...] = ()) -> Table:
        """Return the table. An `optional` column is left out if it is empty."""
        if not self.cells:
            wording = "{file} is in the format of {format}, but has no words. Check the file."
            raise LogprobeError(wording, kind="empty file", file=self.file, format=presets.format)
        n_columns = len(set(chain.from_iterable(self.cells)))
        limits.check_columns(self.file, n_columns)
        if limits.is_too_sparse(n_columns * len(self.cells), sum(map(len, self.cells))):
            wording = "The rows of {file} have too many different columns for one table. Split it."
            raise LogprobeError(wording, kind="over a limit", file=self.file)
        frame = make_frame(self.cells)
        frame = frame.drop(columns=[name for name in optional if frame[name].isna().all()])
        return Table(frame, [Origin(self.file, self.unit, self.numbers)], presets=presets)
