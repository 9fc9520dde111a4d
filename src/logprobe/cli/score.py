"""`logprobe score`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.designs import DesignFlags, MethodsFlag, corrected
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import BiasChoice, Contexts, ModelChoice, PlottedOutput, RegionFlags, SourceFlags
from logprobe.cli.measures import AdditionFlags, MeasureFlags
from logprobe.cli.options import option

By = Literal["text", "word", "token", "row", "region", "effect", "interaction", "prediction", "turn", "layer"]

_WRITTEN_IN_PARTS = (".csv", ".tsv", ".jsonl", ".parquet")


@with_groups
def score(
    *,
    source: SourceFlags,
    choice: ModelChoice,
    by: Annotated[By | None, option("Output", "The table to write. By default your rows, regions or texts.")] = None,
    out: PlottedOutput,
    save: Annotated[Path | None, option("Output", "Keep all the tables in this folder, for logprobe.open.")] = None,
    methods: MethodsFlag,
    progress: shared.Progress = None,
    contexts: Contexts,
    layout: RegionFlags,
    position: Annotated[
        list[str] | None, option("Tables", "A column with the critical word's number, from 1. One for each --column.")
    ] = None,
    transcript: shared.Transcript = None,
    design: DesignFlags,
    scoring: Annotated[dict[str, Any], Takes()],
    punctuation_boundary: Annotated[
        bool, option("Design", "As --word-boundary, and a word may also end at punctuation.", "--punctuation-boundary")
    ] = False,
    measuring: MeasureFlags,
    roc: Annotated[
        str | None, option("Measures", "A column of labels: write how well each measure tells the texts apart.")
    ] = None,
    positive: Annotated[str | None, option("Measures", "The label to detect, unless it is true, yes or 1.")] = None,
    layers: Annotated[str | None, option("Measures", "Score each word at these layers, as in 0,6,12, or all.")] = None,
    adding: AdditionFlags,
    steering: BiasChoice,
) -> None:
    """Score every token, word and text."""
    from logprobe.cli.in_parts import large_input, score_in_parts
    from logprobe.cli.output import deliver_all, tell
    from logprobe.cli.results import Asked
    from logprobe.engine.protocol import backend_of
    from logprobe.scoring.job import for_tooltips

    if by == "layer" or (layers and by is None and not roc):
        by = "layer"
        layers = layers or "all"
    if punctuation_boundary:
        scoring["word_boundary"] = "punctuation"
    has_text_measures = bool(adding.calibration or adding.unigrams or adding.jacobian or measuring.measures)
    asked = Asked(by, design, save, roc, positive, has_text_measures, bool(scoring["entropy"] or scoring["top_k"]))
    needs_all = any([save, out.plot, roc, layers, methods.methods_file, position, transcript, design.columns])
    needs_all |= layout != RegionFlags() or scoring["mask_probability"] is not None or scoring["method"] == "random"
    regions = {"position": position, "transcript": transcript}
    large = None
    if not needs_all and by in (None, "text", "word", "token", "row") and _suffix(out.output) in _WRITTEN_IN_PARTS:
        large = large_input(source, contexts, by)

    texts = large.first if large else source.read(**contexts.roles, **regions, **asdict(layout))
    corpus = None if adding.unigrams is None else logprobe.read(adding.unigrams)
    destination = out.checked(adding.calibration, more_formats=("html",))
    methods.check()
    asked.check(texts, destination)
    calibration = None if adding.calibration is None else logprobe.Calibration.open(adding.calibration)

    model, reference = measuring.models(choice)
    if by in ("effect", "interaction") or design.condition:
        scoring = corrected(scoring, model, texts)
    options = contexts.options | scoring | measuring.options | adding.options(model, corpus)
    options |= {"reference": reference, "layers": layers, "calibration": calibration, "progress": progress}
    options |= {"bias": steering.chosen(model), "bias_scale": steering.bias_scale}
    if destination.is_page:
        options |= for_tooltips(backend_of(model), scoring["top_k"] or 5)
    if large is not None and out.output is not None:
        asked.note_what_is_lost()
        return tell(score_in_parts(model, large, options, asked.table_name(texts), out.output, out.guard_formulas))
    scores = logprobe.score(model, texts, **options)
    deliver_all(
        partial(asked.keep, scores),
        partial(asked.deliver, scores, texts, destination),
        partial(destination.draw, asked.plotter(scores)),
        partial(methods.write, scores.methods),
    )


def _suffix(path: Path | None) -> str:
    return "" if path is None else path.suffix.lower()
