"""`logprobe.pairs`: does a model prefer the good sentence of each minimal pair?"""

import math
import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from logprobe.backends.loading import ModelLike, as_backend
from logprobe.checks import check_unicode, one_of
from logprobe.display.charts import saved_figure
from logprobe.display.figures import number
from logprobe.errors import LogprobeError
from logprobe.files.columns import as_names, find_column
from logprobe.files.table import renumbered
from logprobe.scores.intervals import wilson
from logprobe.scores.lines import model_line
from logprobe.scores.rows import attached
from logprobe.scoring.job import prepare
from logprobe.scoring.measures.frequency import Frequency, penalised
from logprobe.scoring.measures.unigrams import Unigrams
from logprobe.scoring.options import Options
from logprobe.text.passages import as_strings, passages_of
from logprobe.text.texts import Texts, arrangement_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TIE = 1e-4  # nats: a smaller difference is rounding
CRITERIA = ("logprob", "slor", "norm_lp", "pen_lp")
_MOST_GROUPS = 200  # in a plot


@dataclass(frozen=True, eq=False, repr=False)
class Pairs:
    """What `logprobe.pairs` returns.

    Attributes:
        table: A row for each pair, with `logprob_good`, `logprob_bad`, `difference`, `correct` and `tie`.
            Another criterion adds its own two columns, and `difference` is theirs.
        groups: A row for each group, with the figures of `summary`. One row if there are no groups.
        summary: `n_pairs`, `n_correct`, `n_ties`, `n_unscored`, `accuracy`, and its 95% interval `ci_low`, `ci_high`.
        settings: All that is needed to repeat the run.
    """

    table: pd.DataFrame
    groups: pd.DataFrame
    summary: dict[str, Any]
    settings: dict[str, Any]

    @property
    def accuracy(self) -> float:
        """The share of scored pairs whose good text is the likelier. A tie is not correct."""
        return float(self.summary["accuracy"])

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each group's accuracy and interval, best first. `path` may end in png, svg or pdf."""
        from logprobe.choices import plots

        n_keys = self.groups.shape[1] - len(self.summary)
        if len(self.groups) > _MOST_GROUPS:
            raise LogprobeError(
                f"A plot holds {_MOST_GROUPS} groups, not {len(self.groups):,}. Group by another column."
            )
        figures = self.groups.iloc[:, n_keys:].set_axis(list(self.summary), axis=1)
        figures["label"] = [", ".join(map(str, keys)) for keys in self.groups.iloc[:, :n_keys].to_numpy()]
        rows = pd.DataFrame([self.summary | {"label": "All pairs"}])
        if n_keys:
            rows = pd.concat([figures.sort_values("accuracy", ascending=False), rows])
        return saved_figure(plots.accuracies(rows), path)

    def __repr__(self) -> str:
        lines = pair_lines(self.summary, self.settings)
        return "\n".join(["Pairs", *(f"  {label:<10}{value}" for label, value in lines)])


def pairs(
    model: ModelLike,
    good: str | Iterable[str | None],
    bad: str | Iterable[str | None] | None = None,
    *,
    group: str | Iterable[Any] | None = None,
    criterion: str = "logprob",
    unigrams: Unigrams | None = None,
    context: str | Iterable[str | None] | None = None,
    joiner: str | None = None,
    window: int | None = None,
    stride: int | None = None,
    bos: bool | None = None,
    eos: bool = False,
    temperature: float = 1.0,
    method: str | None = None,
    progress: bool | None = None,
) -> Pairs:
    """Compare the total log-probability of each good text with that of its bad twin.

    Args:
        good: The good texts; or, without `bad`, what `logprobe.read` returns for two columns, the good one first.
        bad: As many bad texts.
        group: A label for each pair, or the names of columns of the table that was read.
        criterion: What is compared: "logprob"; "pen_lp", which allows for length; or "slor" or "norm_lp", which allow
            for word frequency too, and need `unigrams`.
        context: What comes before both texts of a pair: one string, or one for each pair.

    The other options are those of `logprobe.score`.
    """
    options = Options.among(locals())
    texts, frame = _in_turn(good, bad)
    keys = _group_keys(renumbered(frame), group, from_table=isinstance(good, Texts)).map(_label)
    one_of("criterion", criterion, CRITERIA)
    if criterion in ("slor", "norm_lp") and unigrams is None:
        raise LogprobeError(f"{criterion} needs word frequencies. Give unigrams from a corpus.")
    if method == "random":
        raise LogprobeError("Random masking scores a sample of tokens, so totals can't be compared. Use word-l2r.")
    if context is not None and not isinstance(context, str):
        contexts = as_strings(context, "context")
        if len(contexts) != len(frame):
            raise LogprobeError(
                f"There are {len(frame):,} pairs but {len(contexts):,} contexts. Give one for each pair."
            )
        context = [before for before in contexts for _ in range(2)]
    passages = passages_of(texts, context, joiner)
    measures = [] if unigrams is None else [Frequency(unigrams)]
    scores = prepare(as_backend(model), passages, options).score(measures, progress)
    scored = scores.texts.assign(pen_lp=penalised)
    settings = scores.settings | {"criterion": criterion}
    sides = {
        f"{name}_{side}": scored[name].to_numpy()[i::2]
        for name in ("logprob", criterion)
        for i, side in enumerate(("good", "bad"))
    }
    difference = pd.Series(sides[f"{criterion}_good"]) - sides[f"{criterion}_bad"]
    correct = (difference > TIE).astype("boolean").mask(difference.isna())
    tie = (difference.abs() <= TIE).astype("boolean").mask(difference.isna())
    outcome = pd.DataFrame({"difference": difference, "correct": correct, "tie": tie})
    table = attached(frame, sides | dict(outcome.items()))

    summary = _figures(outcome)
    if keys.shape[1] == 0:
        return Pairs(table, pd.DataFrame([summary]), summary, settings)
    by = [column for _, column in keys.items()]
    members = [own for _, own in outcome.groupby(by, sort=False, dropna=False)]
    figures = pd.DataFrame(map(_figures, members), columns=list(summary))
    labels = keys.loc[[own.index[0] for own in members]]
    groups = attached(labels, dict(figures.items())).reset_index(drop=True)
    return Pairs(table, groups, summary, settings)


def _in_turn(good: Any, bad: Any) -> tuple[Texts | list[str], pd.DataFrame]:
    """The texts, good and bad in turn, and the table that the results are attached to."""
    if bad is None:
        if not isinstance(good, Texts) or len(arrangement_of(good).roles.column) != 2:
            raise LogprobeError("Give the bad texts too, or read two columns: logprobe.read(…, column=[good, bad]).")
        source = arrangement_of(good)
        frame = source.table.frame.iloc[source.row[::2]]
        if source.roles.grouped:
            frame = frame[source.roles.group].reset_index(drop=True)
        return good, frame
    tables = [arrangement_of(side) for side in (good, bad) if isinstance(side, Texts)]
    if any(table.contexts or len(table.roles.column) > 1 for table in tables):
        raise LogprobeError("Read both columns at once, and pass that alone: logprobe.read(…, column=[good, bad]).")
    goods = as_strings(good, "good")
    bads = as_strings(bad, "bad")
    if len(goods) != len(bads):
        raise LogprobeError(
            f"There are {len(goods):,} good texts but {len(bads):,} bad ones. Give one of each for a pair."
        )
    check_unicode(goods, "good[{}]")
    check_unicode(bads, "bad[{}]")
    if isinstance(good, Texts):
        source = arrangement_of(good)
        frame = source.table.frame.iloc[source.row]
    else:
        frame = pd.DataFrame({"good": goods, "bad": bads})
    return [text for pair in zip(goods, bads, strict=True) for text in pair], frame


def _group_keys(frame: pd.DataFrame, group: Any, from_table: bool) -> pd.DataFrame:
    names = as_names(group)
    are_columns = from_table and (len(names) != len(frame) or set(names) <= set(frame))
    if group is None or isinstance(group, str) or are_columns:
        return frame[[find_column(frame.columns, name, "The table") for name in names]].reset_index(drop=True)
    if len(names) != len(frame):
        raise LogprobeError(f"There are {len(frame):,} pairs but {len(names):,} group labels. Give one for each pair.")
    return pd.DataFrame({"group": names})


def _label(value: Any) -> Any:
    if not isinstance(value, Hashable):
        raise LogprobeError(f"A group's label can't be a {type(value).__name__}. Group by a column of single values.")
    return value.strip() if isinstance(value, str) else value


def _figures(outcome: pd.DataFrame) -> dict[str, Any]:
    n = int(outcome.correct.count())
    n_correct = int(outcome.correct.sum())
    low, high = wilson(n_correct, n)
    return {
        "n_pairs": n,
        "n_correct": n_correct,
        "n_ties": int(outcome.tie.sum()),
        "n_unscored": len(outcome) - n,
        "accuracy": n_correct / n if n else math.nan,
        "ci_low": low,
        "ci_high": high,
    }


def pair_lines(summary: dict[str, Any], settings: dict[str, Any]) -> list[tuple[str, str]]:
    correct = summary["n_correct"]
    ties = summary["n_ties"]
    wrong = summary["n_pairs"] - correct - ties
    unscored = f", {summary['n_unscored']:,} left out for an empty text" if summary["n_unscored"] else ""
    by = "" if settings["criterion"] == "logprob" else f", by {settings['criterion']}"
    accuracy = number(None)
    if summary["n_pairs"]:
        accuracy = f"{summary['accuracy']:.1%}  (95% interval {summary['ci_low']:.1%} to {summary['ci_high']:.1%})"
    return [
        model_line(settings),
        ("pairs", f"{correct:,} right, {wrong:,} wrong, {ties:,} tied{unscored}"),
        ("accuracy", accuracy + by),
    ]
