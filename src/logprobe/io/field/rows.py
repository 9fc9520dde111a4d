"""The rows that a reader of these formats gathers."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.io import limits
from logprobe.io.record import Fault, Place
from logprobe.io.table import Origin, Presets, Table, make_column


@dataclass
class Rows:
    file: str
    unit: str = "line"
    numbers: list[int] = field(default_factory=list)  # of each row's line, or other unit
    cells: list[dict[str, Any]] = field(default_factory=list)

    def add(self, number: int, cells: dict[str, Any]) -> None:
        self.numbers.append(number)
        self.cells.append(cells)

    def fault(self, number: int, reason: str, fix: str) -> LogprobeError:
        return Fault(reason, fix).at(Place(self.unit, number, self.file))

    def table(self, presets: Presets, optional: tuple[str, ...] = ()) -> Table:
        """An `optional` column is left out if it is empty."""
        if not self.cells:
            raise LogprobeError(f"{self.file} is in the format of {presets.format}, but has no words. Check the file.")
        names = dict.fromkeys(name for cells in self.cells for name in cells)
        limits.check_columns(self.file, len(names))
        if limits.is_too_sparse(len(names) * len(self.cells), sum(map(len, self.cells))):
            raise LogprobeError(f"The rows of {self.file} have too many different columns for one table. Split it.")
        frame = pd.DataFrame({name: make_column([cells.get(name) for cells in self.cells]) for name in names})
        frame = frame.drop(columns=[name for name in optional if frame[name].isna().all()])
        return Table(frame, [Origin(self.file, self.unit, self.numbers)], presets=presets)
