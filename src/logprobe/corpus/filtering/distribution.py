"""How a score is spread over a corpus's documents, by what became of them."""

import numpy as np
from matplotlib.figure import Figure

from logprobe.core.arrays import Floats, Ints
from logprobe.results.display.drawing import COLOURS, finish_figure, log_scale, new_figure, shorten, style_axes

_BINS = 50
_COLOURS = [*COLOURS, "#999999", "#7F3C8D", "#8C564B", "#17BECF", "#BCBD22", "#444444", "#F7B6D2"]


def distribution(values: Floats, n_words: Ints, outcome: Ints, names: list[str], measure: str, is_log: bool) -> Figure:
    """A histogram, and beside it each document against its length. `outcome` indexes `names`."""
    figure = new_figure(9.6, 4)
    counts, lengths = figure.subplots(1, 2)
    present = np.unique(outcome)[::-1]  # what is kept comes last, and so always gets the first colour
    colours = _COLOURS[: len(present)]
    own = [outcome == each for each in present]
    edges = np.histogram_bin_edges(values, _BINS).tolist()
    if is_log:
        edges = np.geomspace(values.min() / 1.01, values.max() * 1.01, _BINS + 1).tolist()
    labels = [shorten(names[each]) for each in present]
    counts.hist([values[mask] for mask in own], edges, stacked=True, color=colours, label=labels)
    counts.set(xlabel=measure.capitalize(), ylabel="Documents")
    size = float(np.clip(400 / np.sqrt(len(values)), 2, 20))
    for mask, colour in zip(own, colours, strict=True):
        lengths.scatter(n_words[mask].clip(1), values[mask], size, colour, alpha=0.7, linewidths=0, rasterized=True)
    lengths.set(xlabel="Words", ylabel=measure.capitalize())
    log_scale(lengths.xaxis)
    if is_log:
        log_scale(counts.xaxis, lengths.yaxis)
    style_axes(counts, "y")
    style_axes(lengths, "both")
    figure.legend(loc="outside upper center", ncols=min(len(present), 4), frameon=False)
    return finish_figure(figure)
