"""The result of `logprobe.score`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import pandas as pd

from logprobe.checks import one_of
from logprobe.display.charts import saved_figure
from logprobe.display.page import framed
from logprobe.display.palette import Look
from logprobe.errors import LogprobeError
from logprobe.files.columns import Names
from logprobe.files.writing import export
from logprobe.files.writing.atomic import write_text
from logprobe.scores import store
from logprobe.scores.charts import regions_chart, sentences_chart
from logprobe.scores.effects import effects, observations
from logprobe.scores.lines import summary_lines
from logprobe.scores.page import saved_page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

By = Literal["text", "word", "token", "row", "region", "turn"]
AnyPath = str | os.PathLike[str]

NOTEBOOK_TOKENS = 20_000  # a notebook stores what it shows


class Scores:
    """Tables of scores as pandas DataFrames, in which an unscored entry is null and never 0.

    Attributes:
        summary: Figures pooled over all texts, with their standard errors.
        settings: All that is needed to repeat the run.
    """

    summary: dict[str, Any]
    settings: dict[str, Any]

    def __init__(self, tables: dict[str, pd.DataFrame], summary: dict[str, Any], settings: dict[str, Any]) -> None:
        self._tables = tables
        self.summary = summary
        self.settings = settings

    @property
    def tokens(self) -> pd.DataFrame:
        """A row for each token."""
        return self._tables["tokens"]

    @property
    def words(self) -> pd.DataFrame:
        """A row for each word."""
        return self._tables["words"]

    @property
    def texts(self) -> pd.DataFrame:
        """A row for each text."""
        return self._tables["texts"]

    @property
    def rows(self) -> pd.DataFrame:
        """The table that was read, with the same rows in the same order, and their scores. For strings, `texts`."""
        return self._tables.get("rows", self.texts)

    @property
    def regions(self) -> pd.DataFrame | None:
        """A row for each region beside the columns of the row that it came from, if the texts have regions."""
        return self._tables.get("regions")

    @property
    def turns(self) -> pd.DataFrame | None:
        """A row for each of the assistant's turns that was scored, if the texts are conversations."""
        return self._tables.get("turns")

    def effects(self, *, condition: Names = None) -> pd.DataFrame:
        """How much more surprising each region is in each later text column than in the first, paired by item.

        Args:
            condition: Columns of the table that was read, for whose values the effects are taken apart. With one
                text column, the values of the last are compared, and the other `group` columns name the item.
        """
        found = effects(observations(table_by(self, "region"), self.settings, condition, None))
        if found.empty:
            raise LogprobeError(NO_PAIRS)
        return found

    def save(self, folder: AnyPath) -> None:
        """Keep everything in a folder, for `logprobe.open`. Scores that were saved there before are replaced."""
        store.save(Path(folder).expanduser(), self._tables, self.summary, self.settings)

    def export(self, path: AnyPath, *, by: By = "row", guard_formulas: bool = False) -> None:
        """Write one table as csv, tsv, jsonl, parquet or xlsx, by the path's suffix.

        Args:
            by: Which table.
            guard_formulas: In csv and tsv, put an apostrophe before text that a spreadsheet would run as a formula.
        """
        export.write_file(table_by(self, by), Path(path).expanduser(), guard_formulas)

    def to_html(self, path: AnyPath) -> None:
        """Write the viewer with these scores in it, as one file that works offline."""
        write_text(path, page_of_scores(self, Look()))

    def plot(self, path: AnyPath | None = None, *, text_id: int | list[int] | None = None) -> "Figure":
        """Surprisal word by word, for the given texts or the first few. `path` may end in png, svg or pdf."""
        return saved_figure(sentences_chart(self.words, self.settings, len(self.texts), text_id), path)

    def plot_regions(
        self, path: AnyPath | None = None, *, condition: Names = None, label: str | None = None
    ) -> "Figure":
        """Mean surprisal of each region with its 95% interval, and below it the `effects`, if items can be paired.

        Args:
            condition: Columns of the table that was read. Several text columns count as one more, at the end. The
                last gets a line for each value, and the others a panel.
            label: A column that names the regions. By default they are numbered.
        """
        return saved_figure(regions_chart(table_by(self, "region"), self.settings, condition, label), path)

    def _repr_html_(self) -> str:
        return framed(page_of_scores(self, Look(), NOTEBOOK_TOKENS))

    def __repr__(self) -> str:
        lines = summary_lines(self.summary, self.settings)
        return "\n".join(["Scores", *(f"  {label:<20}{value}" for label, value in lines)])


NO_REGIONS = "These texts have no regions. Read them with --group, --region-marker or --position."
NO_TURNS = "These texts have no turns, because they are not conversations. Choose another table."
NO_PAIRS = (
    "No item has scores in two conditions. Read a text column for each, or name both the item's and the condition's "
    "column with --group, and the latter with --condition."
)


def tables_of(scores: Scores) -> dict[str, pd.DataFrame]:
    return scores._tables


def table_by(scores: Scores, by: str) -> pd.DataFrame:
    one_of("by", by, get_args(By))
    if (table := getattr(scores, f"{by}s")) is None:
        raise LogprobeError(NO_TURNS if by == "turn" else NO_REGIONS)
    return table


def page_of_scores(scores: Scores, look: Look, most_tokens: int | None = None) -> str:
    return saved_page(tables_of(scores), scores.summary, scores.settings, look, most_tokens)


def open(folder: AnyPath) -> Scores:
    """Open what `Scores.save` wrote. It needs neither the model nor torch."""
    return Scores(*store.load(Path(folder).expanduser()))
