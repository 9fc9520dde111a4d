"""`logprobe calibrate temperature` and `logprobe calibrate length`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import logprobe
from logprobe.analyses.options import TemperatureOptions
from logprobe.cli.groups import CONTEXTS, TEXTS, WINDOWS, ResultOutput, Source, refuse_for_saved
from logprobe.cli.options import Only, Progress, option, with_groups
from logprobe.engine.options import LoadOptions
from logprobe.results.settings import ScoringOptions

calibrate = typer.Typer(no_args_is_help=True, help="Fit the best temperature, or how perplexity depends on length.")


@calibrate.command()
@with_groups
def temperature(
    *,
    source: Annotated[Source, TEXTS | CONTEXTS],
    model: LoadOptions,
    options: TemperatureOptions,
    scoring: Annotated[ScoringOptions, Only(WINDOWS)],
    by: Annotated[
        Literal["temperature", "bin"], option("Output", "The curve, or the reliability diagram.")
    ] = "temperature",
    out: ResultOutput,
    progress: Progress = None,
) -> None:
    """Find the temperature with the lowest perplexity, from one pass through the model."""
    texts = source.read()
    destination = out.checked()
    given = options.changed() | scoring.changed() | source.contexts
    destination.deliver_result(logprobe.fit_temperature(model, texts, **given, progress=progress), by)


@calibrate.command()
@with_groups
def length(
    *,
    source: Annotated[Source, TEXTS],
    model: LoadOptions,
    scoring: Annotated[ScoringOptions, Only({*WINDOWS, "temperature", "eos"})],
    out: ResultOutput,
    progress: Progress = None,
) -> None:
    """Learn how perplexity depends on length. -o FILE.json keeps that for score --calibration.

    INPUT is 20 or more reference texts, or a folder of their saved scores.
    """
    from logprobe.analyses.calibration.length import check_enough_texts
    from logprobe.results.lines import input_lines
    from logprobe.results.store import MANIFEST

    if source.inputs and len(source.inputs) == 1 and (manifest := Path(source.inputs[0], MANIFEST)).is_file():
        refuse_for_saved(model, scoring, text=source.text)
        destination = out.checked(manifest, more_formats=("json",))
        scores = logprobe.open(source.inputs[0])
    else:
        texts = source.read()
        destination = out.checked(more_formats=("json",))
        check_enough_texts(len(texts))
        scores = logprobe.score(model, texts, **scoring.changed(), progress=progress)
    calibration = logprobe.fit_length(scores)
    destination.deliver_result(calibration, lines=calibration.lines() + input_lines(scores.settings))
