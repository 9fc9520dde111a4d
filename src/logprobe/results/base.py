"""The base of every result: tables, a summary and settings, which can be shown, exported, saved and plotted."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.core.options import one_of
from logprobe.io.writing import export
from logprobe.io.writing.atomic import check_no_input
from logprobe.results import store
from logprobe.results.display.charts import saved_figure
from logprobe.results.display.paths import without_paths
from logprobe.results.display.terminal import harmless

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AnyPath = str | os.PathLike[str]
Lines = list[tuple[str, str]]  # a label and its value, for each line of a summary


class Result:
    """What a verb returns. Each table is also an attribute, under its name.

    Attributes:
        tables: The tables by name, as pandas DataFrames.
        summary: The figures for the whole run, in plain values.
        settings: All that is needed to repeat the run, in plain values.
    """

    # A subclass keeps all its state in these three, so that what is saved opens whole.
    tables: dict[str, pd.DataFrame]
    summary: dict[str, Any]
    settings: dict[str, Any]
    main_table: ClassVar[str] = "table"

    def __init__(self, tables: dict[str, pd.DataFrame], summary: dict[str, Any], settings: dict[str, Any]) -> None:
        vars(self).update(tables)
        self.tables = tables
        self.summary = summary
        self.settings = settings

    def lines(self) -> Lines:
        """Return the summary in words, as it is printed: a label and a value for each line."""
        raise NotImplementedError

    def table_by(self, by: str | None = None) -> pd.DataFrame:
        """Return the table that has a row for each `by`, such as "word" or "group". By default the main table."""
        names = {"row" if name == "table" else name.removesuffix("s"): name for name in self.tables}
        return self.tables[self.main_table if by is None else names[one_of("by", by, names)]]

    def export(self, path: AnyPath, *, by: str | None = None, guard_formulas: bool | None = None) -> None:
        """Write one table as csv, tsv, jsonl, parquet or xlsx, by the path's suffix. It never replaces an input.

        Args:
            by: Which table, as in `table_by`.
            guard_formulas: In csv and tsv, a cell that would call a function or a program gets an apostrophe before
                it. With True so does all that a spreadsheet would take for a formula, such as `-ing`; with False none.
        """
        target = self._output(path)
        export.note_guarded(export.write_file(self.table_by(by), target, guard_formulas), target, guard_formulas)

    def save(self, folder: AnyPath) -> None:
        """Keep everything in a folder, for `logprobe.open`. An earlier result there is replaced, and nothing else."""
        store.save(Path(folder).expanduser(), self.tables, self.summary, self.settings)

    def plot(self, path: AnyPath | None = None) -> "Figure":
        """Draw the result. `path` may end in png, svg or pdf."""
        return saved_figure(self._figure(), path)

    def _figure(self) -> "Figure":
        raise LogprobeError(f"A result of the kind {type(self).__name__} has no plot. Export its table.")

    def _output(self, path: AnyPath) -> Path:
        """Refuse the file that was scored, even if we wrote it ourselves, or an earlier process read it."""
        target = Path(path).expanduser()
        check_no_input(target, filter(None, [(self.settings.get("input") or {}).get("source")]), "the output")
        return target

    def __repr__(self) -> str:
        lines = self.lines()
        width = max(len(label) for label, _ in lines) + 2
        shown = [type(self).__name__, *(f"  {label:<{width}}{without_paths(value)}" for label, value in lines)]
        return harmless("\n".join(shown))
