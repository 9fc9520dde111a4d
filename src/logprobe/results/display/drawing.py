"""What all plots share. They use no global state of matplotlib's, and users' text is never read as a formula.

matplotlib takes a second to import, so only the functions here import it, when they are called.
"""

import io
import os
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logprobe.core.errors import warn
from logprobe.core.wording import printable
from logprobe.io.writing.atomic import writing_output
from logprobe.io.writing.export import format_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# Okabe & Ito's colours, which colour-blind readers can tell apart; the markers do the same in gray print.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "osD^vP"
PLOT_FORMATS = ("png", "svg", "pdf")
_PHONE_WIDTH, _PANEL_HEIGHT = 3.9, 2.9  # inches


def new_figure(width: float, height: float) -> "Figure":
    """Return an empty figure of this size in inches."""
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    # A notebook shows a plain Figure only once pyplot has been used.
    vars(figure)["_repr_png_"] = partial(render, figure, "png", dpi=100)
    return figure


def render(figure: "Figure", format: str, dpi: int = 200) -> bytes:
    """Return the figure as the bytes of a png, svg or pdf file."""
    import matplotlib

    buffer = io.BytesIO()
    # TrueType in a PDF, because journals refuse matplotlib's default Type 3 fonts.
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format=format, dpi=dpi)
    return buffer.getvalue()


def save_figure(figure: "Figure", path: str | os.PathLike[str] | None) -> "Figure":
    """Write the figure if there is a path, and return it."""
    if path is not None:
        target = Path(path).expanduser()
        format = format_of(target, PLOT_FORMATS)
        with writing_output(target) as temporary:
            temporary.write_bytes(render(figure, format))
    return figure


def stack_panels(figure: "Figure") -> None:
    """Lay a finished figure out again for a phone: one panel above another, with labels of the same size."""
    from matplotlib.ticker import LogLocator

    panels = [axes for axes in figure.axes if axes.get_subplotspec() is not None]  # which leaves out colour bars
    grid = figure.add_gridspec(max(1, len(panels)), 1)
    for i, axes in enumerate(panels):
        axes.set_subplotspec(grid[i])
        if axes.get_xscale() == "log":  # there is room for about five labels
            low, high = axes.xaxis.get_view_interval()
            steps = (1,) if high > 60 * low else (1, 3) if high > 15 * low else _tick_steps(low, 3 * high)
            axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=6))
    height = _PANEL_HEIGHT * grid.nrows + 0.4 * (len(figure.axes) - len(panels))
    for legend in list(figure.legends):
        labels = [text.get_text() for text in legend.get_texts()]
        handles: list[Any] = legend.legend_handles
        legend.remove()
        figure.legend(handles, labels, loc="outside upper left", frameon=False)
        height += 0.22 * len(labels)
    figure.set_size_inches(_PHONE_WIDTH, height)
    with warnings.catch_warnings(action="ignore"):  # a missing font has been told of
        finish_figure(figure)


def shorten(label: str, most: int = 32) -> str:
    """Return a label that is short enough for an axis, and has no control codes."""
    if len(label) > most:
        label = label[: most - 1] + "…"
    return printable(label)


def line_style(i: int) -> dict[str, Any]:
    """Return the colour and the marker of the line with this index."""
    return {"color": COLOURS[i % len(COLOURS)], "marker": MARKERS[i % len(MARKERS)]}


def style_axes(axes: "Axes", grid: Any) -> None:
    """Remove the frame's top and right, and draw grid lines for the axis `grid`: x, y or both."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#e6e6e6")
    axes.set_axisbelow(True)


def finish_figure(figure: "Figure") -> "Figure":
    """Turn formulas off, and add installed fonts for scripts that the default lacks. It is every plot's last step."""
    from matplotlib import font_manager, rcParams
    from matplotlib.text import Text

    texts = figure.findobj(Text)
    families = list(rcParams["font.family"])
    missing = {ord(c) for text in texts for c in text.get_text() if not c.isspace()}
    default = font_manager.findfont(font_manager.FontProperties())
    missing -= font_manager.get_font(default).get_charmap().keys()
    for font in font_manager.fontManager.ttflist:
        usable = font.style == "normal" and "Last Resort" not in font.name and Path(font.fname).exists()
        if missing and usable and (covered := missing & font_manager.get_font(font.fname).get_charmap().keys()):
            families.append(font.name)
            missing -= covered
    if missing:
        warn(
            f"No installed font has {chr(min(missing))!r}, so a PNG or PDF shows boxes. Install one, or write SVG.",
            kind="missing font",
        )
    for text in texts:
        text.set(fontfamily=families, parse_math=False)
    return figure


def log_scale(*each: "Axis") -> None:
    """Make axes logarithmic, with plain numbers at the ticks and not formulas. Call it once the data are drawn."""
    from matplotlib.ticker import LogLocator, NullLocator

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
