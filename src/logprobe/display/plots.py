"""Plots of scores and minimal pairs, for papers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from logprobe.display.drawing import COLOURS, MARKERS, blank, short, tidy, with_fonts
from logprobe.ragged import Floats


def along_sentences(panels: Sequence[tuple[list[str], Floats]], measure: str) -> Figure:
    """A panel for each (words, surprisal in bits), on one scale."""
    longest = max(len(words) for words, _ in panels)
    figure = blank(max(4.5, 1 + 0.42 * longest), 2.3 * len(panels))
    for (axes,), (words, bits) in zip(figure.subplots(len(panels), sharey=True, squeeze=False), panels, strict=True):
        axes.plot(bits, marker="o", color=COLOURS[0], clip_on=False)
        axes.set_xticks(range(len(words)), list(map(short, words)), rotation=40, ha="right", rotation_mode="anchor")
        axes.set(xlim=(-0.5, longest - 0.5), ylabel=f"{measure.capitalize()} (bits)")
        tidy(axes, "y")
    figure.axes[0].set_ylim(bottom=0)
    return with_fonts(figure)


def region_means(means: pd.DataFrame, x_label: str, measure: str) -> Figure:
    """`means` has the columns condition, level, region, label, mean and margin."""
    labels = means.groupby("region").label.first()
    conditions = means.groupby("condition", sort=False, dropna=False)
    figure = blank(min(14, max(6.5, 2.5 + 0.6 * len(labels))), 3.8)
    axes = figure.subplots()
    lines: list[Any] = []
    for i, ((_, own), style) in enumerate(zip(conditions, _styles(conditions["level"].first()), strict=True)):
        own = own.sort_values("region")
        x = labels.index.get_indexer(own.region) + 0.4 * ((i + 0.5) / len(conditions) - 0.5)
        lines.append(axes.errorbar(x, own["mean"], own.margin, capsize=2, markersize=4.5, elinewidth=1, **style))
    step = -(-len(labels) // 25)
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if labels.str.len().max() > 6 else {}
    axes.set_xticks(range(0, len(labels), step), list(map(short, labels.iloc[::step])), **slant)
    axes.set(xlabel=x_label, ylabel=f"Mean {measure} (bits), 95% interval")
    axes.set_ylim(bottom=0)
    tidy(axes, "y")
    if len(conditions) > 1:
        figure.legend(lines, [short(str(name)) for name, _ in conditions], loc="outside right upper", frameon=False)
    return with_fonts(figure)


def _styles(levels: pd.Series) -> list[dict[str, Any]]:
    """Conditions that differ only in the level that ends their name share a colour, and differ in their line."""
    lines = ["-", "--", ":", "-."]
    hue = pd.Series([str(name).removesuffix(level) for name, level in levels.items()]).factorize()[0]
    line = levels.factorize()[0]
    if line.max() >= len(lines):
        hue, line = np.arange(len(levels)), 0 * line
    return [
        {"color": COLOURS[i % len(COLOURS)], "marker": MARKERS[i % len(MARKERS)], "linestyle": lines[j]}
        | ({"markerfacecolor": "white"} if j % 2 else {})
        for i, j in zip(hue, line, strict=True)
    ]


def accuracies(labels: list[str], accuracy: Floats, low: Floats, high: Floats) -> Figure:
    """A row for each label, with its interval, against chance. The last row is the total."""
    figure = blank(7, 1.1 + 0.21 * len(labels))
    axes, y = figure.subplots(), np.arange(len(labels))
    colours = [COLOURS[0]] * (len(labels) - 1) + [COLOURS[1]]
    axes.axvline(0.5, color="gray", linestyle=":", linewidth=1)
    axes.hlines(y, low, high, colours)
    axes.scatter(accuracy, y, 22, colours, clip_on=False, zorder=3)
    axes.set_yticks(y, [short(label, 60) for label in labels], fontsize=8.5)
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.4, -0.6), xlabel="Accuracy, 95% interval")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    tidy(axes, "x")
    return with_fonts(figure)
