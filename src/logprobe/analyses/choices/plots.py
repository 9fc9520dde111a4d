"""The plot of accuracies."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from logprobe.results.display.drawing import COLOURS, blank, short, tidy, with_fonts


def accuracies(rows: pd.DataFrame, chance: float) -> Figure:
    """Each `label`'s `accuracy` with its interval, against chance. The last row is the total."""
    labels = list(rows.label)
    figure = blank(7, 1.1 + 0.21 * len(labels))
    axes = figure.subplots()
    y = np.arange(len(labels))
    colours = [COLOURS[0]] * (len(labels) - 1) + [COLOURS[1]]
    axes.axvline(chance, color="gray", linestyle=":", linewidth=1)
    axes.hlines(y, rows.ci_low, rows.ci_high, colours)
    axes.scatter(rows.accuracy, y, 22, colours, clip_on=False, zorder=3)
    axes.set_yticks(y, [short(label, 60) for label in labels], fontsize=8.5)
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.4, -0.6), xlabel="Accuracy, 95% interval")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    tidy(axes, "x")
    return with_fonts(figure)
