"""`logprobe score`."""

from pathlib import Path
from typing import Annotated, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.groups import BiasChoice, ModelChoice, Source, with_groups
from logprobe.cli.options import option
from logprobe.errors import LogprobeError, warn

By = Literal["text", "word", "token", "row", "region"]


@with_groups
def score(
    source: Source,
    choice: ModelChoice,
    steering: BiasChoice,
    context: shared.Context = None,
    joiner: shared.Joiner = None,
    context_column: shared.ContextColumns = None,
    group: Annotated[list[str] | None, option("Tables", "Rows that agree here are one text. May be repeated.")] = None,
    order: Annotated[str | None, option("Tables", "A column of numbers that puts a text's rows in order.")] = None,
    region_marker: Annotated[str | None, option("Tables", "What separates regions inside a text, such as '*'.")] = None,
    position: Annotated[
        list[str] | None, option("Tables", "A column with the critical word's number, from 1. One for each --column.")
    ] = None,
    window: shared.Window = None,
    stride: shared.Stride = None,
    temperature: shared.Temperature = 1.0,
    entropy: Annotated[bool, option("Scoring", "Add the entropy of each prediction.", "--entropy")] = False,
    rank: Annotated[bool, option("Scoring", "Add each token's rank, and top-1 and top-5 accuracy.", "--rank")] = False,
    top_k: Annotated[int, option("Scoring", "Add this many of the likeliest tokens at each position.")] = 0,
    context_gain: Annotated[bool, option("Scoring", "Add how many bits the context saves.", "--context-gain")] = False,
    bos: shared.Bos = None,
    eos: shared.Eos = False,
    word_boundary: shared.WordBoundary = False,
    method: shared.Method = None,
    mask_probability: Annotated[
        float | None, option("Masked models", "The share of tokens to analyse; with random, to hide at once (0.15).")
    ] = None,
    select: Annotated[
        str, option("Masked models", "Which to analyse: random, content or adaptive.", show_default=True)
    ] = "random",
    seed: Annotated[int, option("Masked models", "Fixes that choice.", show_default=True)] = 0,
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
    output: shared.Output = None,
    format: shared.Format = None,
    guard_formulas: shared.GuardFormulas = False,
    save: Annotated[Path | None, option("Output", "Keep all the tables in this folder, for logprobe.open.")] = None,
    plot: shared.Plot = None,
    condition: Annotated[list[str] | None, option("Output", "A column whose values are the plot's lines.")] = None,
    label: Annotated[str | None, option("Output", "A column that names the regions in the plot.")] = None,
) -> None:
    """Score every token, word and text."""
    from logprobe.cli.output import Destination
    from logprobe.display import terminal
    from logprobe.display.figures import summary_lines
    from logprobe.results import export, store
    from logprobe.results.scores import NO_REGIONS
    from logprobe.text.columns import find_column

    texts = source.read(
        context_column=context_column,
        group=group,
        order=order,
        region_marker=region_marker,
        position=position,
    )
    table, has_regions = texts._table, bool(group or order or region_marker or position)
    destination = Destination(output, format, guard_formulas, plot, (*export.FORMATS, "html"))
    destination.check(table.paths)
    if save is not None:
        store.check_folder(save)
    if (by == "region" or condition or label) and not has_regions:
        raise LogprobeError(NO_REGIONS)
    for name in [*(condition or []), *([label] if label else [])]:
        find_column(table.frame.columns, name, table.name)

    if destination.is_page:  # its tooltips show them
        entropy, rank, top_k = True, True, top_k or 5
    fit = None if calibration is None else logprobe.Calibration.open(calibration)
    corpus, model = None if unigrams is None else logprobe.read(unigrams), choice.load()
    scores = logprobe.score(
        model,
        texts,
        context=context,
        joiner=joiner,
        context_gain=context_gain,
        window=window,
        stride=stride,
        bos=bos,
        eos=eos,
        temperature=temperature,
        entropy=entropy,
        rank=rank,
        top_k=top_k,
        word_boundary=word_boundary,
        method=method,
        mask_probability=mask_probability,
        select=select,
        seed=seed,
        calibration=fit,
        unigrams=None if corpus is None else logprobe.unigrams(model, corpus),
        jacobian=jacobian,
        bias=steering.chosen(model),
        bias_scale=steering.bias_scale,
    )
    if save is not None:
        scores.save(save)
    figures = summary_lines(scores.summary, scores.settings)
    if destination.is_page:
        destination.deliver_page(scores.to_html, figures)
    else:
        if by != "token" and (entropy or top_k) and save is None:
            warn("Entropy and the likeliest tokens are in the token table. Add --by token to get them.")
        usual = "region" if region_marker else "text" if table.plain and table.file_column is None else "row"
        picture = None if by else terminal.coloured_texts(scores.texts, scores.tokens, scores.settings["kind"])
        if not by and (calibration or unigrams or jacobian):
            added = scores.texts.loc[:, "bits_per_byte":].columns[1:]
            picture = terminal.rows(scores.texts[["text", "n_scored", "perplexity", *added]])
        destination.deliver(scores._table(by or usual), figures, picture)
    if plot is not None and has_regions:
        scores.plot_regions(plot, condition=condition, label=label)
    elif plot is not None:
        scores.plot(plot)
