"""The result of `logprobe.score`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, get_args

import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.core.options import one_of
from logprobe.io.columns import Names
from logprobe.results.base import AnyPath, Lines, ResultWithPage
from logprobe.results.charts import regions_chart, sentences_chart
from logprobe.results.display.charts import saved_figure
from logprobe.results.display.palette import Look
from logprobe.results.effects import effects, interactions
from logprobe.results.groups import users_columns
from logprobe.results.lines import prediction_lines, summary_lines
from logprobe.results.methods import methods_of
from logprobe.results.observations import Design, observations, region_labels
from logprobe.results.page import saved_page
from logprobe.results.references import with_references
from logprobe.results.roc import Sides, roc_table, sides_of
from logprobe.results.summary import Totals
from logprobe.results.tables import empty_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

By = Literal["text", "word", "token", "row", "region", "turn", "layer", "prediction"]

NOTEBOOK_TOKENS = 20_000  # a notebook stores what it shows


class Scores(ResultWithPage):
    """Tables of scores as pandas DataFrames, in which an unscored entry is null and never 0.

    Attributes:
        summary: Figures pooled over all texts, with their standard errors.
        settings: All that is needed to repeat the run.
    """

    @classmethod
    def from_texts(cls, texts: pd.DataFrame, rows: pd.DataFrame, settings: dict[str, Any]) -> "Scores":
        """Return the scores of a run that has kept its texts' totals, and no words or tokens."""
        return cls(empty_tables() | {"texts": texts, "rows": rows}, Totals.from_texts(texts).summary(), settings)

    @property
    def tokens(self) -> pd.DataFrame:
        """A row for each token."""
        return self.tables["tokens"]

    @property
    def words(self) -> pd.DataFrame:
        """A row for each word."""
        return self.tables["words"]

    @property
    def texts(self) -> pd.DataFrame:
        """A row for each text."""
        return self.tables["texts"]

    @property
    def rows(self) -> pd.DataFrame:
        """The table that was read, with the same rows in the same order, and their scores. For strings, `texts`."""
        return self.tables.get("rows", self.texts)

    @property
    def regions(self) -> pd.DataFrame | None:
        """A row for each region beside the columns of the row that it came from, if the texts have regions."""
        return self.tables.get("regions")

    @property
    def turns(self) -> pd.DataFrame | None:
        """A row for each of the assistant's turns that was scored, if the texts are conversations."""
        return self.tables.get("turns")

    @property
    def layers(self) -> pd.DataFrame | None:
        """A row for each word and layer, if `layers` were asked for."""
        return self.tables.get("layers")

    @property
    def predictions(self) -> pd.DataFrame | None:
        """A row for each item, if the texts are a SyntaxGym suite. `holds` says whether all its predictions do."""
        return self.tables.get("predictions")

    def roc(self, *, label: str | Iterable[Any], positive: Any = None) -> pd.DataFrame:
        """How well perplexity and each of the run's `measures` tell two kinds of text apart: a row for each.

        `auroc` has a 95% interval, and `tpr_at_1` and `tpr_at_5` are the shares of positive texts that are found when
        at most 1% and 5% of the others are flagged. `direction` says which way a positive text is taken to lie. It is
        fixed for each measure, so an `auroc` under 0.5 means that the measure points the other way here.

        Args:
            label: A column of the table that was read, or a label for each text. With two text columns, "column".
            positive: The label of the texts to detect, such as those that a model wrote. By default true, yes or 1.
        """
        return roc_table(self._sides(label, positive))

    def effects(
        self,
        *,
        condition: Names = None,
        item: Names = None,
        reference: Names = None,
        levels: Names = None,
        interaction: bool = False,
        label: str | None = None,
    ) -> pd.DataFrame:
        """How much more surprising each region, or each whole text, is in one condition than another, paired by item.

        Args:
            condition: Columns of the table that was read. The values of the last are compared, apart for each value
                of the others. Several text columns count as one more, at the end.
            item: The columns that name an item. By default the `group` columns that are no condition, or the row if
                there are several text columns, or a column called item.
            reference: The level that the others are compared with. By default the first.
            levels: Only these, in this order.
            interaction: Give the difference between effects: those of two factors, or (d - c) - (b - a) of four levels.
            label: A column that names the regions.
        """
        found = observations(self, Design(condition, item, reference, levels, label))
        table = interactions(found) if interaction else effects(found.data)
        if table.empty:
            raise LogprobeError(NO_PAIRS)
        if label is not None:
            table.insert(table.columns.get_loc("region") + 1, "label", table.region.map(region_labels(found.data)))
        return table

    def methods(self) -> str:
        """A paragraph for a paper's methods, from the settings that mattered, and the works that it cites."""
        return with_references(methods_of(self))

    def table_by(self, by: str | None = None) -> pd.DataFrame:
        """Return the table that has a row for each `by`: text, word, token, row, region, turn, layer or prediction."""
        by = one_of("by", by or "row", get_args(By))
        if (table := getattr(self, f"{by}s")) is None:
            raise LogprobeError(_MISSING[by], kind="no such table", option="by")
        return table

    def lines(self) -> Lines:
        """Return the summary in words, as it is printed: a label and a value for each line."""
        return summary_lines(self.summary, self.settings) + prediction_lines(self.predictions)

    def plot(self, path: AnyPath | None = None, *, text_id: int | list[int] | None = None) -> "Figure":
        """Surprisal word by word, for the given texts or the first few. `path` may end in png, svg or pdf."""
        return saved_figure(sentences_chart(self.words, self.settings, len(self.texts), text_id), path)

    def plot_regions(
        self,
        path: AnyPath | None = None,
        *,
        condition: Names = None,
        label: str | None = None,
        item: Names = None,
        reference: Names = None,
        levels: Names = None,
    ) -> "Figure":
        """Mean surprisal of each region with its 95% interval, and below it the `effects`, if items can be paired.

        The last condition gets a line for each value, and the others a panel. The options are those of `effects`.
        """
        found = observations(self, Design(condition, item, reference, levels, label))
        return saved_figure(regions_chart(found, self.settings, self.regions is not None), path)

    def plot_roc(self, path: AnyPath | None = None, *, label: str | Iterable[Any], positive: Any = None) -> "Figure":
        """The curves behind `roc`."""
        from logprobe.results.measure_plots import roc_curves

        return saved_figure(roc_curves(self._sides(label, positive)), path)

    def plot_layers(self, path: AnyPath | None = None, *, text_id: int = 0) -> "Figure":
        """A heat map of one text's surprisal, by word and layer."""
        from logprobe.results.measure_plots import layer_map

        return saved_figure(layer_map(table_by(self, "layer"), text_id, len(self.texts)), path)

    def _sides(self, label: Any, positive: Any) -> dict[str, Sides]:
        return sides_of(self.texts, users_columns(self), self.settings, label, positive)

    def _page(self, most_tokens: int | None) -> str:
        return saved_page(self.tables, self.summary, self.settings, Look(), most_tokens)


NO_REGIONS = "These texts have no regions. Read them with group=, region_marker or position=."
NO_TURNS = "These texts have no turns, because they are not conversations. Choose another table."
_MISSING = {
    "region": NO_REGIONS,
    "turn": NO_TURNS,
    "layer": "These scores have no layers. Ask for them with layers=all.",
    "prediction": "These texts have no predictions, because they are no SyntaxGym suite. Choose another table.",
}
NO_PAIRS = (
    "No item has scores in two conditions. Read a text column for each, or name the condition's column with "
    "condition=COLUMN and the item's with item=COLUMN."
)


def tables_of(scores: Scores) -> dict[str, pd.DataFrame]:
    return scores.tables


def items_of(scores: Scores) -> list[tuple[str, ...]]:
    """Return each text with its contexts, which tell whether it is a copy of another."""
    items: list[tuple[str, ...]] = [(text,) for text in scores.texts.text]
    if (contexts := tables_of(scores).get("contexts")) is not None:
        for number, context in zip(contexts.text_id, contexts.context, strict=True):
            items[number] += (context,)
    return items


def has_gaps(texts: pd.DataFrame, tokens: pd.DataFrame) -> pd.Series:
    """For each text, whether a server has left a token of it without a value, so that its total is too good."""
    return texts.text_id.isin(tokens.text_id[tokens.logprob.isna() & (tokens.context_length > 0)])


def table_by(scores: Scores, by: str) -> pd.DataFrame:
    return scores.table_by(by)


def page_of_scores(scores: Scores, look: Look, most_tokens: int | None = None) -> str:
    return saved_page(tables_of(scores), scores.summary, scores.settings, look, most_tokens)
