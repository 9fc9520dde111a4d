"""Plots of calibrations."""

import pandas as pd
from matplotlib.figure import Figure

from logprobe.results.display.drawing import COLOURS, MARKERS, finish_figure, log_scale, new_figure, style_axes


def temperature(curve: pd.DataFrame, reliability: pd.DataFrame, best: float, perplexity: float) -> Figure:
    figure = new_figure(9.5, 3.9)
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
        style_axes(axes, "both")
    return finish_figure(figure)


def by_length(curve: pd.DataFrame, level: float) -> Figure:
    figure = new_figure(6.5, 3.9)
    axes = figure.subplots()
    band = (curve.n_tokens, curve.perplexity_low, curve.perplexity_high)
    axes.fill_between(*band, color=COLOURS[0], alpha=0.15, linewidth=0, label="95% of texts")
    axes.plot(curve.n_tokens, curve.perplexity, color=COLOURS[0], marker=".", label="A usual text")
    axes.axhline(level, color=COLOURS[1], linestyle="--", label="The same, adjusted")
    axes.set(xlabel="Length (tokens)", ylabel="Perplexity")
    log_scale(axes.xaxis, axes.yaxis)
    axes.legend(frameon=False)
    style_axes(axes, "both")
    return finish_figure(figure)
