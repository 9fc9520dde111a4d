"""Plots of scores, for papers: along sentences, by region, as ROC curves and by layer."""

from collections.abc import Iterable, Mapping
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError, Place, warn
from logprobe.core.options import whole_number
from logprobe.results.base import Result
from logprobe.results.display.drawing import COLOURS, finish_figure, line_style, new_figure, shorten, style_axes
from logprobe.results.effects import AROUND_CRITICAL, effects, means, region_labels
from logprobe.results.roc import ClassValues, curve, roc_table
from logprobe.results.runs import surprisal_of
from logprobe.results.settings import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TEXTS, _MOST_WORDS = 4, 60
_MOST_PANELS, _MOST_LINES = 8, 12
_MOST_LABELS = 80  # more words than this are numbered
_STYLES = ("solid", "dashed", "dotted")


def draw_sentences(runs: Mapping[str, Result], text_id: int | list[int] | None) -> "Figure":
    """Draw surprisal word by word, with a panel for each text, all on one scale, and a line for each model."""
    scores = next(iter(runs.values()))
    words = scores.tables["words"]
    chosen = words.text_id.unique()[:_MOST_TEXTS] if text_id is None else np.atleast_1d(text_id)
    panels = [words[words.text_id == number] for number in chosen]
    if not panels or not all(map(len, panels)):
        last = len(scores.tables["texts"]) - 1
        raise LogprobeError(f"There are no words to plot. Choose texts that have some, from 0 to {last:,}.")
    if (longest := max(map(len, panels))) > _MOST_WORDS:
        warn(f"The plot shows the first {_MOST_WORDS} words of a text.", kind="plot cut")
        longest = _MOST_WORDS
    measure = _shared_measure(runs.values())
    figure = new_figure(max(4.5, 1 + 0.42 * longest), 2.3 * len(panels))
    for axes, panel in zip(figure.subplots(len(panels), sharey=True, squeeze=False)[:, 0], panels, strict=True):
        labels = list(map(shorten, panel.word[:longest]))
        for i, run in enumerate(runs.values()):
            own = run.tables["words"]
            bits = own[surprisal_of(run.settings).column][own.text_id == panel.text_id.iloc[0]]
            axes.plot(bits.to_numpy()[:longest], clip_on=False, **line_style(i))
        axes.set_xticks(range(len(labels)), labels, rotation=40, ha="right", rotation_mode="anchor")
        axes.set(xlim=(-0.5, longest - 0.5), ylabel=fill(f"{measure.capitalize()} (bits)", 18))
        style_axes(axes, "y")
    figure.axes[0].set_ylim(bottom=0)
    if len(runs) > 1:
        figure.legend(
            figure.axes[0].lines, list(map(shorten, runs)), loc="outside upper center", ncols=2, frameon=False
        )
    return finish_figure(figure)


def draw_regions(scores: Result, data: pd.DataFrame) -> "Figure":
    """Draw each region's mean surprisal by condition, and the paired effects. `data` has the observations."""
    tables, labels, x_label = _region_tables(scores, data)
    return _region_panels(tables[0], tables[1], labels, x_label, surprisal_of(scores.settings).name)


def draw_regions_by_model(runs: Mapping[str, tuple[Result, pd.DataFrame]]) -> "Figure":
    """Draw a panel for each effect, with a line for each model. If items can't be paired, draw the means so."""
    found = {name: _region_tables(*run) for name, run in runs.items()}
    tables, labels, x_label = next(iter(found.values()))
    are_paired = not tables[1].empty
    lines = pd.concat([own[are_paired].assign(model=name) for name, (own, *_) in found.items()])
    panels = (lines.condition + ", " + lines["level"]).str.strip(", ")
    _check_size(panels.nunique(), len(runs))
    lines = lines.assign(condition=panels, level=lines.model)
    both = (lines[:0], lines) if are_paired else (lines, lines[:0])
    return _region_panels(*both, labels, x_label, _shared_measure(scores for scores, _ in runs.values()))


def _shared_measure(runs: Iterable[Result]) -> str:
    names = {surprisal_of(each.settings).name for each in runs}
    return names.pop() if len(names) == 1 else "surprisal"


def _region_tables(scores: Result, data: pd.DataFrame) -> tuple[list[pd.DataFrame], pd.Series, str]:
    """Return the means and the effects as they are drawn, the labels of the ticks, and that of their axis."""
    roles = Settings.of(scores.settings).input
    by_position = roles is not None and bool(roles.position)
    if by_position:
        data = data[data.region.abs() <= AROUND_CRITICAL]
    _check_size(data.condition.nunique(), data["level"].nunique())
    tables = [means(data, ["condition", "level"]), effects(data)]
    labels = region_labels(data)
    x_label = "Word, from the critical word" if by_position else "Region"
    if "regions" not in scores.tables:  # then the levels go along the axis, with a line for each condition
        labels = pd.Series(data["level"].unique())
        places = {level: place for place, level in labels.items()}
        tables = [each.assign(region=each["level"].map(places), level=each.condition, condition="") for each in tables]
        x_label = ""
    return tables, labels, x_label


def _check_size(n_panels: int, n_lines: int) -> None:
    if not (0 < n_panels <= _MOST_PANELS and n_lines <= _MOST_LINES):
        raise LogprobeError(
            f"These conditions make {n_panels:,} panels of {n_lines:,} lines, and a plot holds 1 to {_MOST_PANELS} "
            f"of up to {_MOST_LINES}. Name another column.",
            kind="plot too large",
            option="condition",
        )


def _region_panels(
    means: pd.DataFrame, effects: pd.DataFrame, labels: pd.Series, x_label: str, measure: str
) -> "Figure":
    """Draw a column of panels for each condition: a line for each level, of any `means` and below of any `effects`."""
    tables = [each for each in (means, effects.rename(columns={"delta_bits": "bits"})) if not each.empty]
    conditions = tables[0].condition.unique()
    levels = list(tables[0]["level"].unique())
    narrowest = 4.5 if len(conditions) == 1 else 2.7
    width = min(14, max(narrowest, 0.4 * len(labels)) * len(conditions))
    n_rows, height = (1, 3.8) if len(tables) == 1 else (2, 6)
    figure = new_figure(width + 1, height)
    grid = figure.subplots(n_rows, len(conditions), sharex=True, sharey="row", squeeze=False)
    lines: dict[str, Any] = {}
    for row, table in zip(grid, tables, strict=True):
        for axes, condition in zip(row, conditions, strict=True):
            for level, own in table[table.condition == condition].groupby("level", sort=False):
                i = levels.index(level)
                own = own.set_index("region").reindex(labels.index)  # an empty region is a gap
                x = np.arange(len(labels)) + 0.3 * ((i + 0.5) / len(levels) - 0.5)
                lines[str(level)] = axes.errorbar(
                    x, own.bits, own.ci_high - own.bits, capsize=2, markersize=4.5, elinewidth=1, **line_style(i)
                )
            style_axes(axes, "y")
    for axes, condition in zip(grid[0], conditions, strict=True):
        axes.set_title(shorten(condition), fontsize=10)
    if not means.empty:
        grid[0, 0].set(ylabel=f"Mean {measure} (bits),\n95% interval", ylim=(0, None))
    if not effects.empty:
        references = effects.reference.unique()
        reference = shorten(references[0], 20) if len(references) == 1 else "the first line"
        grid[-1, 0].set_ylabel(f"Minus {reference} (bits),\npaired 95% interval")
        for axes in grid[-1]:
            axes.axhline(0, color="gray", linestyle=":", linewidth=1)
    step = -(-len(labels) // 25)
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if labels.str.len().max() > 6 else {}
    for axes in grid[-1]:
        axes.set_xticks(range(0, len(labels), step), list(map(shorten, labels.iloc[::step])), **slant)
        axes.set_xlabel(x_label)
    if len(levels) > 1:
        handles = [lines[level] for level in levels]
        ncols = min(len(levels), 2 * len(conditions))
        figure.legend(handles, list(map(shorten, levels)), loc="outside upper center", ncols=ncols, frameon=False)
    return finish_figure(figure)


def draw_roc(sides: dict[str, ClassValues]) -> "Figure":
    """Draw a ROC curve for each measure, the best first."""
    figure = new_figure(6.6, 4.4)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="gray", linestyle=":", linewidth=1)
    for i, row in enumerate(roc_table(sides).sort_values("auroc", ascending=False).itertuples()):
        lap, colour = divmod(i, len(COLOURS))
        label = f"{row.auroc:.3f}  {shorten(row.measure)}"
        dashes = _STYLES[lap % len(_STYLES)]
        axes.plot(*curve(*sides[row.measure]), label=label, color=COLOURS[colour], linestyle=dashes, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="False positives", ylabel="True positives")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:.0%}")
    figure.legend(loc="outside right center", title="AUROC", alignment="left", frameon=False)
    style_axes(axes, "both")
    return finish_figure(figure)


def draw_layers(layers: pd.DataFrame, text_id: int, n_texts: int) -> "Figure":
    """Draw a heat map of one text's surprisal, by word and layer."""
    own = layers[layers.text_id == whole_number("text_id", text_id, 0, n_texts - 1)]
    if own.empty:
        wording = "{place:capital} has no words. Choose another."
        raise LogprobeError(wording, kind="nothing to plot", place=Place("text", text_id))
    grid = own.pivot(index="layer", columns="word_index", values="surprisal_bits")
    words = own.word[own.layer == own.layer.iloc[0]]
    figure = new_figure(max(5, 2 + 0.32 * min(len(words), _MOST_LABELS)), 2 + 0.22 * min(len(grid), 50))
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
        axes.set_xticks(range(len(words)), list(map(shorten, words)), rotation=45, ha="right", rotation_mode="anchor")
    figure.colorbar(image, label="Surprisal (bits)", extend="max")
    return finish_figure(figure)
