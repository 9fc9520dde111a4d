"""The plot of a comparison."""

from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from logprobe.core.arrays import Floats
from logprobe.results.display.drawing import COLOURS, finish_figure, log_scale, new_figure, shorten, style_axes


def differences(models: pd.DataFrame, kl: dict[str, Floats]) -> Figure:
    """Each later model's difference from the first, and the distribution of KL over tokens where there is one."""
    others = models.iloc[1:]
    n_panels, width = (2, 10.5) if kl else (1, 7)
    figure = new_figure(width, max(2.8, 1.4 + 0.4 * len(others)))
    left, *right = figure.subplots(1, n_panels, squeeze=False)[0]
    y = np.arange(len(others))
    colours = [COLOURS[i % len(COLOURS)] for i in range(len(others))]
    left.axvline(0, color="gray", linestyle=":", linewidth=1)
    left.hlines(y, others.ci_low, others.ci_high, colours)
    left.scatter(others.delta_bits_per_byte, y, 28, colours, zorder=3)
    left.set_yticks(y, [fill(shorten(name, 60), 26) for name in others.model])
    left.set(ylim=(len(others) - 0.4, -0.6), xlabel="Bits per byte (lower is better), 95% interval")
    left.set_title(f"Difference from\n{shorten(models.model.iloc[0], 44)}", fontsize=10)
    left.locator_params(axis="x", nbins=5)
    style_axes(left, "x")
    for axes in right:
        shares = 1 - np.linspace(0, 1, 500) ** 2
        for name, colour in zip(others.model, colours, strict=True):
            if name in kl:
                axes.plot(np.quantile(kl[name].clip(1e-8), shares), shares, color=colour)
        axes.set(xlabel="KL from the first model (nats)", ylabel="Share of tokens at or below", ylim=(0, 1))
        log_scale(axes.xaxis)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        style_axes(axes, "both")
    return finish_figure(figure)
