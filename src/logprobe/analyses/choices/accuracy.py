"""Accuracy by group, for pairs and for questions."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.core.wording import plural
from logprobe.results.display.drawing import save_figure
from logprobe.results.groups import group_numbers
from logprobe.results.rows import attach_columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TIE = 1e-4  # nats: a smaller difference is rounding
_MOST_GROUPS = 200  # in a plot


def on_copies(summary: dict[str, Any]) -> str:
    return f"; copies count once ({plural(summary['n_copies'], 'more row')})" if summary["n_copies"] else ""


def by_group(
    outcome: pd.DataFrame, keys: pd.DataFrame, figures_of: Callable[[pd.DataFrame], dict[str, Any]]
) -> tuple[dict[str, Any], pd.DataFrame]:
    """The figures of all rows, and a table of each group's after its keys.

    Rows that have the same `item` are copies, as when each subject saw it, and count once.
    """

    def once(rows: pd.DataFrame) -> dict[str, Any]:
        distinct = rows.drop_duplicates("item")
        return figures_of(distinct) | {"n_copies": len(rows) - len(distinct)}

    summary = once(outcome)
    if keys.shape[1] == 0:
        return summary, pd.DataFrame([summary])
    member, labels = group_numbers(keys)
    figures = pd.DataFrame([once(own) for _, own in outcome.groupby(member)], columns=list(summary))
    return summary, attach_columns(labels, dict(figures.items())).reset_index(drop=True)


def labelled(groups: pd.DataFrame, summary: dict[str, Any]) -> pd.DataFrame:
    """The figures of each group under their own names, and its keys as one `label`. Empty without groups."""
    n_keys = groups.shape[1] - len(summary)
    figures = groups.iloc[:, n_keys:].set_axis(list(summary), axis=1)
    figures["label"] = [", ".join(map(str, keys)) for keys in groups.iloc[:, :n_keys].to_numpy()]
    return figures if n_keys else figures[:0]


def with_interval(accuracy: float, low: float, high: float) -> str:
    return f"{accuracy:.1%}  (95% interval {low:.1%} to {high:.1%})"


def accuracy_chart(
    groups: pd.DataFrame,
    summary: dict[str, Any],
    ends: tuple[str, str],
    total: str,
    chance: float,
    path: str | os.PathLike[str] | None,
) -> "Figure":
    """`ends` name the interval's columns, and `total` the last row."""
    if len(groups) > _MOST_GROUPS:
        raise LogprobeError(f"A plot holds {_MOST_GROUPS} groups, not {len(groups):,}. Group by another column.")
    rows = labelled(groups, summary).sort_values("accuracy", ascending=False).to_dict("records")
    table = pd.DataFrame([*rows, summary | {"label": total}]).rename(columns={ends[0]: "ci_low", ends[1]: "ci_high"})
    return save_figure(accuracies(table, chance), path)


def accuracies(rows: pd.DataFrame, chance: float) -> "Figure":
    """Each `label`'s `accuracy` with its interval, against chance. The last row is the total."""
    from matplotlib.ticker import PercentFormatter

    from logprobe.results.display.drawing import COLOURS, finish_figure, new_figure, shorten, style_axes

    labels = list(rows.label)
    figure = new_figure(7, 1.1 + 0.21 * len(labels))
    axes = figure.subplots()
    y = np.arange(len(labels))
    colours = [COLOURS[0]] * (len(labels) - 1) + [COLOURS[1]]
    axes.axvline(chance, color="gray", linestyle=":", linewidth=1)
    axes.hlines(y, rows.ci_low, rows.ci_high, colours)
    axes.scatter(rows.accuracy, y, 22, colours, clip_on=False, zorder=3)
    axes.set_yticks(y, [shorten(label, 60) for label in labels], fontsize=8.5)
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.4, -0.6), xlabel="Accuracy, 95% interval")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    style_axes(axes, "x")
    return finish_figure(figure)
