"""Draw which outputs depend on which inputs.

The matrix is [output position, input position], with 0 for no effect and NaN for an input that was not tried.
"""

from typing import TYPE_CHECKING

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from logprobe.core.arrays import Bools, Floats
from logprobe.results.display.paths import short_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CELLS = 32
# The marks differ without colour too.
_LEAK = ("X", "bold #D55E00")
_PAST = ("o", "#0072B2")
_NONE = (".", "dim")
_UNTRIED = (" ", "dim")


def draw_grid(dependence: Floats) -> RenderableType:
    """Draw for a terminal. In a long input a cell stands for several positions, and shows a leak if any has one."""
    step = -(-len(dependence) // _MOST_CELLS)
    starts = np.arange(0, len(dependence), step)

    def cells(part: Floats) -> Bools:
        by_row = np.logical_or.reduceat(part > 0, starts, 0)
        return np.logical_or.reduceat(by_row, starts, 1)

    future = cells(np.triu(dependence, 1))
    past = cells(np.tril(dependence))
    tried = cells(np.where(np.isnan(dependence), 0.0, 1.0))
    scale = "" if step == 1 else f" ({step} positions a cell)"
    lines = [Text(f"output  input →{scale}", "dim")]
    lines.append(Text(" " * 8 + "".join(f"{start:<8}" for start in starts[::4]).rstrip(), "dim"))
    for start, *marked in zip(starts, future, past, tried, strict=True):
        lines.append(Text.assemble((f"{start:>6} ", "dim"), *map(_mark, *marked)))
    legend = Text.assemble(" " * 8, _PAST, " past or present  ", _LEAK, " future: a leak  ", _NONE, " no effect")
    if not tried.all():
        legend.append("  blank: not tried")
    return Group(*lines, legend)


def _mark(leaks: bool, reads: bool, tried: bool) -> tuple[str, str]:
    if leaks:
        mark, style = _LEAK
    elif not tried:
        mark, style = _UNTRIED
    else:
        mark, style = _PAST if reads else _NONE
    return f" {mark}", style


def draw_figure(dependence: Floats, title: str, verdict: str) -> "Figure":
    from matplotlib.colors import LinearSegmentedColormap, LogNorm  # matplotlib takes a second to import
    from matplotlib.ticker import MaxNLocator

    from logprobe.results.display.drawing import COLOURS, finish_figure, new_figure, shorten

    is_sampled = np.isnan(dependence).any()
    dependence = np.where(np.isnan(dependence), 0, dependence)
    finite = dependence[(dependence > 0) & np.isfinite(dependence)]
    top = float(finite.max(initial=0)) or 1.0
    least = min(finite.min(initial=top), top / 10)
    norm = LogNorm(10 ** np.floor(np.log10(least)), top)  # from a power of ten, so that two of them are marked
    figure = new_figure(6.6, 4.7)
    axes = figure.subplots()
    parts = [
        (np.triu(dependence, 1), "#F6C9A6", COLOURS[1], "Movement with a later input: a leak"),
        (np.tril(dependence), "#C4DFEE", COLOURS[0], "Movement with a past or present input"),
    ]
    for part, pale, full, label in parts:
        if part.any():
            shades = LinearSegmentedColormap.from_list(label, [pale, full])
            image = axes.imshow(np.ma.masked_equal(part.clip(max=top), 0), shades, norm, interpolation="none")
            figure.colorbar(image, label=label, shrink=0.85, pad=0.02)
            if is_sampled:  # a column of a long row is narrower than a pixel
                outputs, inputs = part.nonzero()
                moved = part[outputs, inputs].clip(max=top)
                axes.scatter(inputs, outputs, s=6, c=moved, marker="s", cmap=shades, norm=norm)
    edges = -0.5, len(dependence) - 0.5
    axes.plot(edges, edges, color="gray", linestyle=":", linewidth=0.8)
    axes.set(xlim=edges, ylim=edges[::-1], aspect="equal", xlabel="Input position", ylabel="Output position")
    axes.set_title(
        f"{shorten(short_name(title), 44)}\n{verdict.capitalize()}" + "; only some inputs were tried" * bool(is_sampled)
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    for scale in figure.axes[1:]:  # their labels would be formulas
        scale.yaxis.set_major_formatter("{x:g}")
        scale.minorticks_off()
    return finish_figure(figure)
