"""Choose and average what the plots of scores show."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError, warn
from logprobe.results.effects import effects, means
from logprobe.results.observations import Observations, region_labels, surprisal_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TEXTS, _MOST_WORDS = 4, 60
_MOST_PANELS, _MOST_LINES = 8, 12
_AROUND_CRITICAL = 3  # words on either side


def sentences_chart(
    words: pd.DataFrame, settings: dict[str, Any], n_texts: int, text_id: int | list[int] | None
) -> "Figure":
    from logprobe.results import plots  # matplotlib takes a second to import

    chosen = words.text_id.unique()[:_MOST_TEXTS] if text_id is None else np.atleast_1d(text_id)
    panels = [words[words.text_id == number] for number in chosen]
    if not panels or not all(map(len, panels)):
        raise LogprobeError(f"There are no words to plot. Choose texts that have some, from 0 to {n_texts - 1:,}.")
    if max(map(len, panels)) > _MOST_WORDS:
        warn(f"The plot shows the first {_MOST_WORDS} words of a text.")
    column, measure = surprisal_of(settings)
    shown = [panel[:_MOST_WORDS] for panel in panels]
    return plots.along_sentences([(list(panel.word), panel[column].to_numpy()) for panel in shown], measure)


def regions_chart(found: Observations, settings: dict[str, Any], has_regions: bool) -> "Figure":
    from logprobe.results import plots

    data = found.data
    by_position = settings["input"]["position"]
    if by_position:
        data = data[data.region.abs() <= _AROUND_CRITICAL]
    n_panels = data.condition.nunique()
    n_lines = data["level"].nunique()
    if not (0 < n_panels <= _MOST_PANELS and n_lines <= _MOST_LINES):
        raise LogprobeError(
            f"These conditions make {n_panels:,} panels of {n_lines:,} lines, and a plot holds 1 to {_MOST_PANELS} "
            f"of up to {_MOST_LINES}. Name another column."
        )
    tables = [means(data, ["condition", "level"]), effects(data)]
    labels = region_labels(data)
    x_label = "Word, from the critical word" if by_position else "Region"
    if not has_regions:  # then the levels go along the axis, with a line for each condition
        labels = pd.Series(data["level"].unique())
        places = {level: place for place, level in labels.items()}
        tables = [each.assign(region=each["level"].map(places), level=each.condition, condition="") for each in tables]
        x_label = ""
    return plots.region_means(tables[0], tables[1], labels, x_label, surprisal_of(settings).name)
