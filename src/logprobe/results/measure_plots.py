"""Plots of ROC curves and of layers."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number
from logprobe.results.display.drawing import COLOURS, blank, short, tidy, with_fonts
from logprobe.results.roc import Sides, curve, roc_table

_MOST_LABELS = 80  # more words than this are numbered
_STYLES = ("solid", "dashed", "dotted")


def roc_curves(sides: dict[str, Sides]) -> Figure:
    figure = blank(6.6, 4.4)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="gray", linestyle=":", linewidth=1)
    for i, row in enumerate(roc_table(sides).sort_values("auroc", ascending=False).itertuples()):
        lap, colour = divmod(i, len(COLOURS))
        label = f"{row.auroc:.3f}  {short(row.measure)}"
        dashes = _STYLES[lap % len(_STYLES)]
        axes.plot(*curve(*sides[row.measure]), label=label, color=COLOURS[colour], linestyle=dashes, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="False positives", ylabel="True positives")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right center", title="AUROC", alignment="left", frameon=False)
    tidy(axes, "both")
    return with_fonts(figure)


def layer_map(layers: pd.DataFrame, text_id: int, n_texts: int) -> Figure:
    own = layers[layers.text_id == whole_number("text_id", text_id, 0, n_texts - 1)]
    if own.empty:
        raise LogprobeError(f"Text {text_id} has no words. Choose another.")
    grid = own.pivot(index="layer", columns="word_index", values="surprisal_bits")
    words = own.word[own.layer == own.layer.iloc[0]]
    figure = blank(max(5, 2 + 0.32 * min(len(words), _MOST_LABELS)), 2 + 0.22 * min(len(grid), 50))
    axes = figure.subplots()
    # The first layers can cost hundreds of bits, which would leave the others one colour.
    finite = grid.to_numpy()[np.isfinite(grid.to_numpy())]
    top = np.quantile(finite, 0.8) if len(finite) else 1
    image = axes.imshow(grid.clip(upper=2 * top), cmap="viridis_r", vmin=0, vmax=top, aspect="auto", origin="lower")
    step = -(-len(grid) // 40)
    axes.set_yticks(range(0, len(grid), step), list(map(str, grid.index[::step])))
    axes.set_ylabel("Layer")
    if len(words) > _MOST_LABELS:
        axes.set_xlabel("Word")
    else:
        axes.set_xticks(range(len(words)), list(map(short, words)), rotation=45, ha="right", rotation_mode="anchor")
    figure.colorbar(image, label="Surprisal (bits)", extend="max")
    return with_fonts(figure)
