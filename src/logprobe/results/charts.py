"""Choose and average what the plots of scores show."""

import os
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from logprobe.errors import LogprobeError, warn
from logprobe.results.atomic import replacing
from logprobe.results.export import format_of
from logprobe.results.rows import our_column
from logprobe.text.columns import Names, as_names, find_column

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_FORMATS = ("png", "svg", "pdf")
_MOST_TEXTS, _MOST_WORDS, _MOST_CONDITIONS = 4, 60, 12
_AROUND_CRITICAL = 3  # words on either side
# The column that is plotted and its name, with and without the word-boundary correction.
_MEASURES = {True: ("surprisal_corrected_bits", "corrected surprisal"), False: ("surprisal_bits", "surprisal")}


def sentences_chart(
    words: pd.DataFrame, settings: dict[str, Any], n_texts: int, text_id: int | list[int] | None
) -> "Figure":
    from logprobe.display import plots  # matplotlib takes a second to import

    chosen = list(words.text_id.unique()[:_MOST_TEXTS]) if text_id is None else np.atleast_1d(text_id).tolist()
    panels = [words[words.text_id == number] for number in chosen]
    if not panels or not all(map(len, panels)):
        raise LogprobeError(f"There are no words to plot. Choose texts that have some, from 0 to {n_texts - 1:,}.")
    if max(map(len, panels)) > _MOST_WORDS:
        warn(f"The plot shows the first {_MOST_WORDS} words of a text.")
    column, measure = _MEASURES[settings["word_boundary"]]
    shown = [panel[:_MOST_WORDS] for panel in panels]
    return plots.along_sentences([(list(panel.word), panel[column].to_numpy()) for panel in shown], measure)


def regions_chart(regions: pd.DataFrame, settings: dict[str, Any], condition: Names, label: str | None) -> "Figure":
    from logprobe.display import plots

    roles, (column, measure) = settings["input"], _MEASURES[settings["word_boundary"]]
    means = region_means(regions, roles, condition, label, column)
    if not 0 < (count := means.condition.nunique()) <= _MOST_CONDITIONS:
        raise LogprobeError(
            f"{count:,} conditions have scores, and a plot holds 1 to {_MOST_CONDITIONS}. Name another column."
        )
    return plots.region_means(means, "Word, from the critical word" if roles["position"] else "Region", measure)


def region_means(
    regions: pd.DataFrame, roles: dict[str, Any], condition: Names, label: str | None, bits: str
) -> pd.DataFrame:
    """For each condition and region: its label, the mean surprisal over texts, and the half-width of a t-interval.

    Where several factors make a condition, `level` is its value of the last one.
    """
    columns = [find_column(regions.columns, name, "The table") for name in as_names(condition)]
    columns += [our_column(regions, "column")] if len(roles["column"]) > 1 else []
    region = regions[our_column(regions, "region")]
    factors = [regions[column].astype(str).str.strip().fillna("") for column in columns] or [
        pd.Series("", region.index)
    ]
    labels = region if label is None else regions[find_column(regions.columns, label, "The table")]
    data = pd.DataFrame(
        {
            "condition": reduce(lambda first, second: first + ", " + second, factors),
            "level": factors[-1] if len(factors) > 1 else "",
            "region": region,
            "label": labels.astype(str),
            "bits": regions[our_column(regions, bits)],
        }
    ).dropna(subset=["bits", "region"])
    if roles["position"]:
        data = data[data.region.abs() <= _AROUND_CRITICAL]
    data["label"] = data.groupby("region").label.transform(lambda labels: " / ".join(labels.unique()[:2]))
    groups = data.groupby(["condition", "level", "region", "label"], sort=False, dropna=False).bits
    means = groups.agg(["mean", "sem", "count"]).reset_index()
    return means.assign(margin=means["sem"] * stdtrit(np.maximum(means["count"] - 1, 1), 0.975))


def finished(figure: "Figure", path: str | os.PathLike[str] | None) -> "Figure":
    """Write the figure, if there is a path."""
    from logprobe.display import drawing

    if path is not None:
        target = Path(path).expanduser()
        format = format_of(target, PLOT_FORMATS)
        with replacing(target) as temporary:
            drawing.write(figure, temporary, format)
    return figure
