"""Plots of scores, for papers."""

from collections.abc import Sequence
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from logprobe.core.arrays import Floats
from logprobe.results.display.drawing import COLOURS, MARKERS, blank, short, tidy, with_fonts


def along_sentences(panels: Sequence[tuple[list[str], Floats]], measure: str) -> Figure:
    """A panel for each (words, surprisal in bits), on one scale."""
    longest = max(len(words) for words, _ in panels)
    figure = blank(max(4.5, 1 + 0.42 * longest), 2.3 * len(panels))
    column = figure.subplots(len(panels), sharey=True, squeeze=False)[:, 0]
    for axes, (words, bits) in zip(column, panels, strict=True):
        axes.plot(bits, marker="o", color=COLOURS[0], clip_on=False)
        axes.set_xticks(range(len(words)), list(map(short, words)), rotation=40, ha="right", rotation_mode="anchor")
        axes.set(xlim=(-0.5, longest - 0.5), ylabel=fill(f"{measure.capitalize()} (bits)", 18))
        tidy(axes, "y")
    figure.axes[0].set_ylim(bottom=0)
    return with_fonts(figure)


def region_means(means: pd.DataFrame, effects: pd.DataFrame, labels: pd.Series, x_label: str, measure: str) -> Figure:
    """A column of panels for each condition: a line of `means` for each level, and below them any paired `effects`."""
    conditions = means.condition.unique()
    levels = list(means["level"].unique())
    narrowest = 4.5 if len(conditions) == 1 else 2.7
    width = min(14, max(narrowest, 0.4 * len(labels)) * len(conditions))
    n_rows, height = (1, 3.8) if effects.empty else (2, 6)
    figure = blank(width + 1, height)
    grid = figure.subplots(n_rows, len(conditions), sharex=True, sharey="row", squeeze=False)
    lines: dict[str, Any] = {}
    for row, table in zip(grid, (means, effects.rename(columns={"delta_bits": "bits"})), strict=False):
        for axes, condition in zip(row, conditions, strict=True):
            for level, own in table[table.condition == condition].groupby("level", sort=False):
                i = levels.index(level)
                own = own.set_index("region").reindex(labels.index)  # an empty region is a gap
                x = np.arange(len(labels)) + 0.3 * ((i + 0.5) / len(levels) - 0.5)
                style: dict[str, Any] = {"color": COLOURS[i % len(COLOURS)], "marker": MARKERS[i % len(MARKERS)]}
                lines[str(level)] = axes.errorbar(
                    x, own.bits, own.ci_high - own.bits, capsize=2, markersize=4.5, elinewidth=1, **style
                )
            tidy(axes, "y")
    for axes, condition in zip(grid[0], conditions, strict=True):
        axes.set_title(short(condition), fontsize=10)
    grid[0, 0].set(ylabel=f"Mean {measure} (bits),\n95% interval", ylim=(0, None))
    if not effects.empty:
        references = effects.reference.unique()
        reference = short(references[0], 20) if len(references) == 1 else "the first line"
        grid[1, 0].set_ylabel(f"Minus {reference} (bits),\npaired 95% interval")
        for axes in grid[1]:
            axes.axhline(0, color="gray", linestyle=":", linewidth=1)
    step = -(-len(labels) // 25)
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if labels.str.len().max() > 6 else {}
    for axes in grid[-1]:
        axes.set_xticks(range(0, len(labels), step), list(map(short, labels.iloc[::step])), **slant)
        axes.set_xlabel(x_label)
    if len(levels) > 1:
        handles = [lines[level] for level in levels]
        ncols = min(len(levels), 2 * len(conditions))
        figure.legend(handles, list(map(short, levels)), loc="outside upper center", ncols=ncols, frameon=False)
    return with_fonts(figure)
