"""`logprobe score`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import BiasChoice, Contexts, ModelChoice, PlottedOutput, RegionFlags, SourceFlags
from logprobe.cli.measures import MeasureFlags
from logprobe.cli.options import option
from logprobe.errors import LogprobeError, warn
from logprobe.scoring.options import CAUSAL

By = Literal["text", "word", "token", "row", "region", "effect", "turn", "layer"]


@with_groups
def score(
    *,
    source: SourceFlags,
    contexts: Contexts,
    layout: RegionFlags,
    position: Annotated[
        list[str] | None, option("Tables", "A column with the critical word's number, from 1. One for each --column.")
    ] = None,
    choice: ModelChoice,
    scoring: Annotated[dict[str, Any], Takes()],
    context_gain: Annotated[bool, option("Scoring", "Add how many bits the context saves.", "--context-gain")] = False,
    punctuation_boundary: Annotated[
        bool, option(CAUSAL, "As --word-boundary, and a word may also end at punctuation.", "--punctuation-boundary")
    ] = False,
    measuring: MeasureFlags,
    roc: Annotated[
        str | None, option("Measures", "A column of labels: write how well each measure tells the texts apart.")
    ] = None,
    positive: Annotated[str | None, option("Measures", "The label to detect, unless it is true, yes or 1.")] = None,
    layers: Annotated[str | None, option("Measures", "Score each word at these layers, as in 0,6,12, or all.")] = None,
    steering: BiasChoice,
    calibration: Annotated[
        Path | None, option("Fair scores", "A file from calibrate length: add adjusted perplexity and percentile.")
    ] = None,
    unigrams: shared.Unigrams = None,
    jacobian: Annotated[
        bool,
        option(
            "Fair scores", "Add the Jacobian adjustment. It is not fair to length: use --calibration.", "--jacobian"
        ),
    ] = False,
    by: Annotated[By | None, option("Output", "The table to write. By default your rows, regions or texts.")] = None,
    out: PlottedOutput,
    save: Annotated[Path | None, option("Output", "Keep all the tables in this folder, for logprobe.open.")] = None,
    condition: Annotated[
        list[str] | None, option("Output", "A column of conditions, for the plot and effects. May be repeated.")
    ] = None,
    label: Annotated[str | None, option("Output", "A column that names the regions in the plot.")] = None,
    progress: shared.Progress = None,
) -> None:
    """Score every token, word and text."""
    from logprobe.backends.model import backend_of
    from logprobe.cli.output import deliver_all, rescuing_scores
    from logprobe.display import terminal
    from logprobe.files.columns import find_column
    from logprobe.scores import store
    from logprobe.scores.conditions import is_pseudo
    from logprobe.scores.lines import critical_lines, summary_lines
    from logprobe.scores.scores import NO_PAIRS, NO_REGIONS, NO_TURNS, table_by
    from logprobe.scoring.settings import for_tooltips
    from logprobe.text.texts import arrangement_of

    texts = source.read(**contexts.roles, position=position, **asdict(layout))
    table = arrangement_of(texts).table
    columns = arrangement_of(texts).roles.column
    has_regions = bool(position or layout != RegionFlags())
    has_text_measures = bool(calibration or unigrams or jacobian or measuring.measures)
    corpus = None if unigrams is None else logprobe.read(unigrams)
    destination = out.checked(texts, corpus, more_formats=("html",))
    if by in (None, "row", "region"):
        destination.check_holds(table.frame)
    if save is not None:
        store.check_folder(save)
    if (by in ("region", "effect") or condition or label) and not has_regions:
        raise LogprobeError(NO_REGIONS)
    if by == "turn" and arrangement_of(texts).conversations is None:
        raise LogprobeError(NO_TURNS)
    for name in filter(None, [*(condition or []), label, roc != "column" and roc]):
        find_column(table.frame.columns, name, table.name)
    if by == "effect" and len(columns) < 2 and not (condition and layout.group):
        raise LogprobeError(NO_PAIRS)
    if has_text_measures and save is None and by not in (None, "text", "row"):
        raise LogprobeError(
            "--measures, --calibration, --unigrams and --jacobian add to the table of texts. Write that, or --save."
        )
    if roc and (by or layers or destination.is_page):
        raise LogprobeError("--roc writes a table of its own. Leave out --by and --layers, and write it to no page.")
    if by == "layer" or (layers and by is None):
        by = "layer"
        layers = layers or "all"
    if punctuation_boundary:
        scoring["word_boundary"] = "punctuation"

    fit = None if calibration is None else logprobe.Calibration.open(calibration)
    model, reference = measuring.models(choice)
    if destination.is_page:
        scoring |= for_tooltips(backend_of(model), scoring["top_k"] or 5)
    scores = logprobe.score(
        model,
        texts,
        **contexts.options,
        **scoring,
        context_gain=context_gain,
        **measuring.options,
        reference=reference,
        layers=layers,
        calibration=fit,
        unigrams=None if corpus is None else logprobe.unigrams(model, corpus),
        jacobian=jacobian,
        bias=steering.chosen(model),
        bias_scale=steering.bias_scale,
        progress=progress,
    )
    figures = summary_lines(scores.summary, scores.settings)
    if position:  # so that a position that counts otherwise than it was meant to is seen at once
        figures += critical_lines(scores.rows, columns)

    def keep() -> None:
        if save is not None:
            with rescuing_scores(scores):
                scores.save(save)

    def deliver() -> None:
        if destination.is_page:
            return destination.deliver_page(scores.to_html, scores.rows, figures)
        if by != "token" and (scoring["entropy"] or scoring["top_k"]) and save is None:
            warn("Entropy and the likeliest tokens are in the token table. Add --by token to get them.")
        if roc:
            with rescuing_scores(scores):
                areas = scores.roc(label=roc, positive=positive)
            return destination.deliver(areas, figures)
        if by == "effect":
            with rescuing_scores(scores):
                effects = scores.effects(condition=condition)
            return destination.deliver(effects, figures)
        if by is not None:
            return destination.deliver(table_by(scores, by), figures)
        if has_text_measures:
            added = scores.texts.loc[:, "bits_per_byte":].columns[1:]
            picture = terminal.rows(scores.texts[["text", "n_scored", "perplexity", *added]])
        else:
            picture = terminal.coloured_texts(scores.texts, scores.tokens, is_pseudo(scores.settings))
        usual = "text" if table.plain and table.file_column is None else "row"
        destination.deliver(table_by(scores, "region" if layout.region_marker else usual), figures, picture)

    plot: Any = partial(scores.plot_regions, condition=condition, label=label) if has_regions else scores.plot
    if roc:
        plot = partial(scores.plot_roc, label=roc, positive=positive)
    if layers:
        plot = scores.plot_layers
    deliver_all(keep, deliver, partial(destination.draw, plot))
