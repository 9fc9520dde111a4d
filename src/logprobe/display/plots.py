"""Plots for papers. They use no global state of matplotlib's, and users' text is never read as a formula."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import PercentFormatter

from logprobe.display.terminal import harmless
from logprobe.errors import warn
from logprobe.ragged import Floats

# Okabe & Ito's colours, which colour-blind readers can tell apart; the markers do the same in gray print.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "osD^vP"


def along_sentences(panels: Sequence[tuple[list[str], Floats]]) -> Figure:
    """A panel for each (words, surprisal in bits), on one scale."""
    longest = max(len(words) for words, _ in panels)
    figure = Figure((max(4.5, 1 + 0.42 * longest), 2.3 * len(panels)), layout="constrained")
    for (axes,), (words, bits) in zip(figure.subplots(len(panels), sharey=True, squeeze=False), panels, strict=True):
        axes.plot(bits, marker="o", color=_COLOURS[0], clip_on=False)
        axes.set_xticks(range(len(words)), list(map(_short, words)), rotation=40, ha="right", rotation_mode="anchor")
        axes.set(xlim=(-0.5, longest - 0.5), ylabel="Surprisal (bits)")
        _style(axes, "y")
    figure.axes[0].set_ylim(bottom=0)
    return _with_fonts(figure)


def region_means(means: pd.DataFrame, x_label: str) -> Figure:
    """`means` has the columns condition, region, label, mean and margin."""
    labels = means.groupby("region").label.first()
    conditions = means.groupby("condition", sort=False, dropna=False)
    figure = Figure((min(14, max(6.5, 2.5 + 0.6 * len(labels))), 3.8), layout="constrained")
    axes = figure.subplots()
    lines: list[Any] = []
    for i, (_, own) in enumerate(conditions):
        own = own.sort_values("region")
        x = labels.index.get_indexer(own.region) + 0.4 * ((i + 0.5) / len(conditions) - 0.5)
        style: dict[str, Any] = {"color": _COLOURS[i % len(_COLOURS)], "marker": _MARKERS[i % len(_MARKERS)]}
        lines.append(axes.errorbar(x, own["mean"], own.margin, capsize=2, markersize=4.5, elinewidth=1, **style))
    step = -(-len(labels) // 25)
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if labels.str.len().max() > 6 else {}
    axes.set_xticks(range(0, len(labels), step), list(map(_short, labels.iloc[::step])), **slant)
    axes.set(xlabel=x_label, ylabel="Mean surprisal (bits), 95% interval")
    axes.set_ylim(bottom=0)
    _style(axes, "y")
    if len(conditions) > 1:
        figure.legend(lines, [_short(str(name)) for name, _ in conditions], loc="outside right upper", frameon=False)
    return _with_fonts(figure)


def accuracies(labels: list[str], accuracy: Floats, low: Floats, high: Floats) -> Figure:
    """A row for each label, with its interval, against chance. The last row is the total."""
    figure = Figure((7, 1.1 + 0.21 * len(labels)), layout="constrained")
    axes, y = figure.subplots(), np.arange(len(labels))
    colours = [_COLOURS[0]] * (len(labels) - 1) + [_COLOURS[1]]
    axes.axvline(0.5, color="gray", linestyle=":", linewidth=1)
    axes.hlines(y, low, high, colours)
    axes.scatter(accuracy, y, 22, colours, clip_on=False, zorder=3)
    axes.set_yticks(y, [_short(label, 60) for label in labels], fontsize=8.5)
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.4, -0.6), xlabel="Accuracy, 95% interval")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _style(axes, "x")
    return _with_fonts(figure)


def write(figure: Figure, path: Path, format: str) -> None:
    # TrueType in a PDF, because journals refuse matplotlib's default Type 3 fonts.
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(path, format=format, dpi=200)


def _short(label: str, most: int = 32) -> str:
    return harmless(label if len(label) <= most else label[: most - 1] + "…")


def _style(axes: Axes, grid: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#e6e6e6")
    axes.set_axisbelow(True)


def _with_fonts(figure: Figure) -> Figure:
    """Add installed fonts for the scripts that the default one lacks."""
    texts = figure.findobj(Text)
    families = list(matplotlib.rcParams["font.family"])
    missing = {ord(c) for text in texts for c in text.get_text() if not c.isspace()}
    missing -= font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap().keys()
    for font in font_manager.fontManager.ttflist:
        usable = font.style == "normal" and "Last Resort" not in font.name and Path(font.fname).exists()
        if missing and usable and (covered := missing & font_manager.get_font(font.fname).get_charmap().keys()):
            families, missing = [*families, font.name], missing - covered
    if missing:
        warn(f"No installed font has {chr(min(missing))!r}, so a PNG or PDF shows boxes. Install one, or write SVG.")
    for text in texts:
        text.set(fontfamily=families, parse_math=False)
    return figure
