"""Plots of comparisons and calibrations."""

from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from logprobe.display.drawing import COLOURS, MARKERS, blank, log_scale, short, tidy, with_fonts
from logprobe.ragged import Floats


def differences(models: pd.DataFrame, kl: dict[str, Floats]) -> Figure:
    """Each later model's difference from the first, and the distribution of KL over tokens where there is one."""
    others = models.iloc[1:]
    figure = blank(10.5 if kl else 7, max(2.8, 1.4 + 0.4 * len(others)))
    left, *right = figure.subplots(1, 1 + bool(kl), squeeze=False)[0]
    y, colours = np.arange(len(others)), [COLOURS[i % len(COLOURS)] for i in range(len(others))]
    left.axvline(0, color="gray", linestyle=":", linewidth=1)
    left.hlines(y, others.ci_low, others.ci_high, colours)
    left.scatter(others.delta_bits_per_byte, y, 28, colours, zorder=3)
    left.set_yticks(y, [fill(short(name, 60), 26) for name in others.model])
    left.set(ylim=(len(others) - 0.4, -0.6), xlabel="Bits per byte (lower is better), 95% interval")
    left.set_title(f"Difference from\n{short(models.model.iloc[0], 44)}", fontsize=10)
    left.locator_params(axis="x", nbins=5)
    tidy(left, "x")
    for axes in right:
        shares = 1 - np.linspace(0, 1, 500) ** 2
        for name, colour in zip(others.model, colours, strict=True):
            if name in kl:
                axes.plot(np.quantile(kl[name].clip(1e-8), shares), shares, color=colour)
        axes.set(xlabel="KL from the first model (nats)", ylabel="Share of tokens at or below", ylim=(0, 1))
        log_scale(axes.xaxis)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        tidy(axes, "both")
    return with_fonts(figure)


def temperature(curve: pd.DataFrame, reliability: pd.DataFrame, best: float, perplexity: float) -> Figure:
    figure = blank(9.5, 3.9)
    left, right = figure.subplots(1, 2)
    shown = curve[curve.perplexity <= max(10 * perplexity, curve.perplexity.nsmallest(5).max())]
    left.plot(shown.temperature, shown.perplexity, color=COLOURS[0], marker=".")
    left.plot(best, perplexity, color=COLOURS[1], marker="s", linestyle="", label=f"Best: {best:.3f}")
    left.set(xlabel="Temperature", ylabel="Perplexity")
    log_scale(left.xaxis, left.yaxis)
    right.plot([0, 1], [0, 1], color="gray", linestyle=":", linewidth=1)
    for i, (value, own) in enumerate(reliability.groupby("temperature", sort=False)):
        errors = [(own.accuracy - own.ci_low).clip(0), (own.ci_high - own.accuracy).clip(0)]
        label = f"Temperature {value:.3g}"
        right.errorbar(own.confidence, own.accuracy, errors, color=COLOURS[i], marker=MARKERS[i], ms=4, label=label)
    right.set(xlabel="Probability of the likeliest token", ylabel="How often it is right, 95% interval")
    for axes in (left, right):
        axes.legend(frameon=False)
        tidy(axes, "both")
    return with_fonts(figure)


def by_length(curve: pd.DataFrame, level: float) -> Figure:
    figure = blank(6.5, 3.9)
    axes = figure.subplots()
    band = (curve.n_tokens, curve.perplexity_low, curve.perplexity_high)
    axes.fill_between(*band, color=COLOURS[0], alpha=0.15, linewidth=0, label="95% of texts")
    axes.plot(curve.n_tokens, curve.perplexity, color=COLOURS[0], marker=".", label="A usual text")
    axes.axhline(level, color=COLOURS[1], linestyle="--", label="The same, adjusted")
    axes.set(xlabel="Length (tokens)", ylabel="Perplexity")
    log_scale(axes.xaxis, axes.yaxis)
    axes.legend(frameon=False)
    tidy(axes, "both")
    return with_fonts(figure)
