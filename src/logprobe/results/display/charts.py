"""Plots as files."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from logprobe.io.writing.atomic import writing
from logprobe.io.writing.export import format_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


PLOT_FORMATS = ("png", "svg", "pdf")


def saved_figure(figure: "Figure", path: str | os.PathLike[str] | None) -> "Figure":
    """Write the figure, if there is a path."""
    from logprobe.results.display import drawing  # matplotlib takes a second to import

    if path is not None:
        target = Path(path).expanduser()
        format = format_of(target, PLOT_FORMATS)
        with writing(target) as temporary:
            drawing.write(figure, temporary, format)
    return figure
