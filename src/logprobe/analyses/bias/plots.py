"""Plots of a head's biases, and of what scaling them does to generated text."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from logprobe.results.display.drawing import COLOURS, MARKERS, finish_figure, log_scale, new_figure, style_axes

_MEASURES = {
    **{f"distinct_{n}": f"Distinct {n}-grams" for n in range(1, 5)},
    "repetition": "Repeated 4-grams",
    "zipf_slope": "Zipf slope",
    "frequent_share": "Share of frequent tokens",
}
_METHODS = {"bias_scale": "Bias scale", "temperature": "Temperature", "human": "Human text"}


def against_frequency(tokens: pd.DataFrame, biases: pd.DataFrame) -> Figure:
    """A row of two panels for each row of `biases`, whose index has their names."""
    figure = new_figure(9.5, 3.7 * len(biases))
    bins = tokens.drop(columns="token").groupby(np.log2(tokens["count"]).astype(int)).mean()
    ends = np.array([tokens.frequency.min(), tokens.frequency.max()])
    for (left, right), bias in zip(figure.subplots(len(biases), 2, squeeze=False), biases.itertuples(), strict=True):
        name = bias.Index
        effect = tokens[f"effect_{name}"]
        left.scatter(tokens.frequency, effect, 7, COLOURS[0], alpha=0.3, linewidths=0, rasterized=True)
        line = bias.alpha * (np.log(ends) - np.log(tokens.frequency).mean())
        left.plot(ends, line, color=COLOURS[1], label=f"{bias.alpha:.2f} × log frequency")
        left.set(xlabel="Frequency in the corpus", ylabel=f"Effect of {name} on the logit")
        log_scale(left.xaxis)
        right.plot(ends, ends, color="gray", linestyle=":", linewidth=1, label="A perfect match")
        for i, (column, label) in enumerate([("predicted", "With"), (f"predicted_without_{name}", "Without")]):
            right.plot(bins.frequency, bins[column], color=COLOURS[i], marker=MARKERS[i], ms=4, label=f"{label} {name}")
        right.set(xlabel="Frequency in the corpus, by bin", ylabel="Mean predicted probability")
        log_scale(right.xaxis, right.yaxis)
        for axes in (left, right):
            axes.legend(frameon=False, loc="upper left")
            style_axes(axes, "both")
    return finish_figure(figure)


def sweep(table: pd.DataFrame) -> Figure:
    figure = new_figure(13, 6.4)
    *panels, key = figure.subplots(2, 4).flat
    for axes, (measure, label) in zip(panels, _MEASURES.items(), strict=True):
        for i, method in enumerate(_METHODS):
            _trace(axes, table[table.method == method].sort_values("value"), measure, i, _METHODS[method])
        axes.set(xlabel="The judge's perplexity", ylabel=label)
        log_scale(axes.xaxis)
        style_axes(axes, "both")
    key.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False, title="With 95% intervals")
    key.axis("off")
    return finish_figure(figure)


def _trace(axes: Axes, own: pd.DataFrame, measure: str, i: int, label: str) -> None:
    def margins(name: str) -> list[pd.Series]:
        return [own[name] - own[f"{name}_low"], own[f"{name}_high"] - own[name]]

    if len(own):
        errors = margins(measure), margins("perplexity")
        style: dict[str, Any] = {"color": COLOURS[i], "marker": MARKERS[i], "ms": 4, "elinewidth": 0.6}
        axes.errorbar(own.perplexity, own[measure], *errors, **style, label=label)
    offset = (-4, 5) if i == 0 else (4, -10)
    side = "right" if i == 0 else "left"
    for _, row in own.dropna(subset="value").iterrows():
        place = row.perplexity, row[measure]
        axes.annotate(f"{row.value:g}", place, offset, textcoords="offset points", color=COLOURS[i], size=8, ha=side)
