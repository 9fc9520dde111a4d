"""`logprobe score`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.groups import (
    BiasChoice,
    Contexts,
    ModelChoice,
    PlottedOutput,
    RegionFlags,
    Scoring,
    SourceFlags,
    with_groups,
)
from logprobe.cli.options import option
from logprobe.errors import LogprobeError, warn
from logprobe.text.texts import arrangement_of

By = Literal["text", "word", "token", "row", "region", "effect"]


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
    scoring: Scoring,
    entropy: Annotated[bool, option("Scoring", "Add the entropy of each prediction.", "--entropy")] = False,
    rank: Annotated[bool, option("Scoring", "Add each token's rank, and top-1 and top-5 accuracy.", "--rank")] = False,
    top_k: Annotated[int, option("Scoring", "Add this many of the likeliest tokens at each position.")] = 0,
    context_gain: Annotated[bool, option("Scoring", "Add how many bits the context saves.", "--context-gain")] = False,
    word_boundary: shared.WordBoundary = False,
    mask_probability: shared.MaskProbability = None,
    select: Annotated[
        str, option("Masked models", "Which to analyse: random, content or adaptive.", show_default=True)
    ] = "random",
    seed: shared.MaskSeed = 0,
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
    from logprobe.display import terminal
    from logprobe.files.columns import find_column
    from logprobe.scores import store
    from logprobe.scores.lines import critical_lines, summary_lines
    from logprobe.scores.scores import NO_PAIRS, NO_REGIONS

    texts = source.read(context_column=contexts.context_column, position=position, **asdict(layout))
    table, has_regions = arrangement_of(texts).table, bool(position or layout != RegionFlags())
    corpus = None if unigrams is None else logprobe.read(unigrams)
    destination = out.checked(table.paths + (() if corpus is None else arrangement_of(corpus).table.paths), "html")
    if by in (None, "row", "region"):
        destination.check_holds(table.frame)
    if save is not None:
        store.check_folder(save)
    if (by in ("region", "effect") or condition or label) and not has_regions:
        raise LogprobeError(NO_REGIONS)
    for name in [*(condition or []), *([label] if label else [])]:
        find_column(table.frame.columns, name, table.name)

    if by == "effect" and len(arrangement_of(texts).roles.column) < 2 and not (condition and layout.group):
        raise LogprobeError(NO_PAIRS)
    if (
        (calibration or unigrams or jacobian)
        and save is None
        and (destination.is_page or by in ("word", "token", "region", "effect"))
    ):
        raise LogprobeError(
            "--calibration, --unigrams and --jacobian add to the table of texts. Write that, or --save."
        )
    if destination.is_page:  # its tooltips show them
        entropy, rank, top_k = True, True, top_k or 5
    fit = None if calibration is None else logprobe.Calibration.open(calibration)
    model = choice.load()
    scores = logprobe.score(
        model,
        texts,
        **contexts.options,
        **asdict(scoring),
        context_gain=context_gain,
        entropy=entropy,
        rank=rank,
        top_k=top_k,
        word_boundary=word_boundary,
        mask_probability=mask_probability,
        select=select,
        seed=seed,
        calibration=fit,
        unigrams=None if corpus is None else logprobe.unigrams(model, corpus),
        jacobian=jacobian,
        bias=steering.chosen(model),
        bias_scale=steering.bias_scale,
        progress=progress,
    )
    if save is not None:
        scores.save(save)
    figures = summary_lines(scores.summary, scores.settings)
    if position:  # so that a position that counts otherwise than it was meant to is seen at once
        figures += critical_lines(scores.rows, arrangement_of(texts).roles.column)
    if destination.is_page:
        destination.deliver_page(scores.to_html, figures)
    else:
        if by != "token" and (entropy or top_k) and save is None:
            warn("Entropy and the likeliest tokens are in the token table. Add --by token to get them.")
        usual = "region" if layout.region_marker else "text" if table.plain and table.file_column is None else "row"
        picture = None if by else terminal.coloured_texts(scores.texts, scores.tokens, scores.settings["kind"])
        if not by and (calibration or unigrams or jacobian):
            added = scores.texts.loc[:, "bits_per_byte":].columns[1:]
            picture = terminal.rows(scores.texts[["text", "n_scored", "perplexity", *added]])
        chosen = scores.effects(condition=condition) if by == "effect" else scores._table(by or usual)
        destination.deliver(chosen, figures, picture)
    destination.draw(partial(scores.plot_regions, condition=condition, label=label) if has_regions else scores.plot)
