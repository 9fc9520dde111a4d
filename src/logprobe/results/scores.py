"""The result of `logprobe.score`."""

from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa

from logprobe.display.figures import summary_lines


class Scores:
    """Tables of scores as pandas DataFrames, in which an unscored entry is null and never 0.

    Attributes:
        summary: Figures pooled over all texts, with their standard errors.
        settings: All that is needed to repeat the run.
    """

    def __init__(self, tables: dict[str, pa.Table], summary: dict[str, Any], settings: dict[str, Any]) -> None:
        self._tables = tables
        self.summary = summary
        self.settings = settings

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """A row for each token."""
        return _frame(self._tables["tokens"])

    @cached_property
    def words(self) -> pd.DataFrame:
        """A row for each word."""
        return _frame(self._tables["words"])

    @cached_property
    def texts(self) -> pd.DataFrame:
        """A row for each text."""
        return _frame(self._tables["texts"])

    def __repr__(self) -> str:
        lines = summary_lines(self.summary, self.settings)
        return "\n".join(["Scores", *(f"  {label:<20}{value}" for label, value in lines)])


def _frame(table: pa.Table) -> pd.DataFrame:
    frame = table.to_pandas()
    for name in {"rank", "context_length"} & set(table.column_names):  # whole numbers that can be null
        frame[name] = frame[name].astype("Int64")
    return frame
