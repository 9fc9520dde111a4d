"""What all plots share. They use no global state of matplotlib's, and users' text is never read as a formula."""

import io
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, NullLocator

from logprobe.core.errors import warn
from logprobe.results.display.terminal import harmless

# Okabe & Ito's colours, which colour-blind readers can tell apart; the markers do the same in gray print.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "osD^vP"
_PHONE_WIDTH, _PANEL_HEIGHT = 3.9, 2.9  # inches


class _ShownFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        buffer = io.BytesIO()
        write(self, buffer, "png", dpi=100)
        return buffer.getvalue()


def blank(width: float, height: float) -> Figure:
    return _ShownFigure((width, height), layout="constrained")


def write(figure: Figure, path: Path | BinaryIO, format: str, dpi: int = 200) -> None:
    # TrueType in a PDF, because journals refuse matplotlib's default Type 3 fonts.
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(path, format=format, dpi=dpi)


def stack_panels(figure: Figure) -> None:
    """Lay a finished figure out again for a phone: one panel above another, with labels of the same size."""
    panels = [axes for axes in figure.axes if axes.get_subplotspec() is not None]  # which leaves out colour bars
    grid = figure.add_gridspec(max(1, len(panels)), 1)
    for i, axes in enumerate(panels):
        axes.set_subplotspec(grid[i])
    height = _PANEL_HEIGHT * grid.nrows + 0.4 * (len(figure.axes) - len(panels))
    for legend in list(figure.legends):
        labels = [text.get_text() for text in legend.get_texts()]
        handles: list[Any] = legend.legend_handles
        legend.remove()
        figure.legend(handles, labels, loc="outside upper left", frameon=False)
        height += 0.22 * len(labels)
    figure.set_size_inches(_PHONE_WIDTH, height)
    with warnings.catch_warnings(action="ignore"):  # a missing font has been told of
        with_fonts(figure)


def short(label: str, most: int = 32) -> str:
    if len(label) > most:
        label = label[: most - 1] + "…"
    return harmless(label)


def tidy(axes: Axes, grid: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#e6e6e6")
    axes.set_axisbelow(True)


def with_fonts(figure: Figure) -> Figure:
    """The last step of every plot: turn formulas off, and add installed fonts for scripts that the default lacks."""
    texts = figure.findobj(Text)
    families = list(matplotlib.rcParams["font.family"])
    missing = {ord(c) for text in texts for c in text.get_text() if not c.isspace()}
    default = font_manager.findfont(font_manager.FontProperties())
    missing -= font_manager.get_font(default).get_charmap().keys()
    for font in font_manager.fontManager.ttflist:
        usable = font.style == "normal" and "Last Resort" not in font.name and Path(font.fname).exists()
        if missing and usable and (covered := missing & font_manager.get_font(font.fname).get_charmap().keys()):
            families.append(font.name)
            missing -= covered
    if missing:
        warn(f"No installed font has {chr(min(missing))!r}, so a PNG or PDF shows boxes. Install one, or write SVG.")
    for text in texts:
        text.set(fontfamily=families, parse_math=False)
    return figure


def log_scale(*each: Axis) -> None:
    """With plain numbers at the ticks, which would otherwise be formulas. Call it once the data are drawn."""
    for axis in each:
        set_scale = axis.axes.set_xscale if axis is axis.axes.xaxis else axis.axes.set_yscale
        set_scale("log")
        axis.set_major_locator(LogLocator(subs=_tick_steps(*axis.get_view_interval())))
        axis.set_major_formatter(lambda value, _: f"{value:,g}" if value >= 1e-3 else f"{value:.0e}")
        axis.set_minor_locator(NullLocator())


def _tick_steps(low: float, high: float) -> tuple[float, ...]:
    if high > 300 * low:
        return (1,)
    if high > 8 * low:
        return (1, 2, 5)
    return (1, 1.5, 2, 3, 4, 5, 7)
