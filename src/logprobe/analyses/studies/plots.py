"""The plot of a regression of reading times."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from logprobe.results.display.drawing import COLOURS, MARKERS, finish_figure, new_figure, shorten, style_axes


def slopes_and_gains(slopes: pd.DataFrame, table: pd.DataFrame, unit: str) -> Figure:
    """A line over the lags for each model, and beside it the models' held-out gains."""
    n_models = len(table)
    figure = new_figure(9, max(3.4, 1 + 0.3 * n_models))
    by_lag, by_model = figure.subplots(1, 2, width_ratios=(3, 2))
    for i, row in enumerate(table.itertuples()):
        style: dict[str, Any] = {"color": COLOURS[i % len(COLOURS)], "marker": MARKERS[i % len(MARKERS)], "capsize": 2}
        own = slopes[slopes.model == row.model]
        x = own.lag + 0.3 * ((i + 0.5) / n_models - 0.5)
        by_lag.errorbar(x, own.slope, own.slope_high - own.slope, elinewidth=1, **style)
        by_model.errorbar(row.delta_loglik, i, xerr=row.delta_loglik_high - row.delta_loglik, elinewidth=1, **style)
    lags = np.unique(slopes.lag)
    by_lag.set_xticks(lags, list(map(str, lags)))
    by_lag.set(xlabel="Words since the surprising word", ylabel=f"Slope ({shorten(unit)} a bit), 95% interval")
    by_lag.axhline(0, color="gray", linestyle=":", linewidth=1)
    by_model.set_yticks(range(n_models), list(map(shorten, table.model)))
    by_model.set(xlabel="Held-out gain in log-likelihood\n(nats a row), 95% interval", ylim=(n_models - 0.5, -0.5))
    by_model.axvline(0, color="gray", linestyle=":", linewidth=1)
    style_axes(by_lag, "y")
    style_axes(by_model, "x")
    return finish_figure(figure)
