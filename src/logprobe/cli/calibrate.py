"""`logprobe calibrate temperature` and `logprobe calibrate length`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import with_groups
from logprobe.cli.groups import Contexts, ModelChoice, PlottedOutput, Scoring, SourceFlags, Windows, refuse_for_saved
from logprobe.cli.options import option

calibrate = typer.Typer(no_args_is_help=True, help="Fit the best temperature, or how perplexity depends on length.")


@calibrate.command()
@with_groups
def temperature(
    *,
    source: SourceFlags,
    contexts: Contexts,
    choice: ModelChoice,
    temperatures: Annotated[str | None, option("Scoring", "More points for the grid of 0.25 to 8: 0.9,1.1.")] = None,
    windows: Windows,
    by: Annotated[
        Literal["temperature", "bin"], option("Output", "The curve, or the reliability diagram.")
    ] = "temperature",
    out: PlottedOutput,
    progress: shared.Progress = None,
) -> None:
    """Find the temperature with the lowest perplexity, from one pass through the model."""
    from logprobe.cli.inputs import numbers
    from logprobe.results.lines import input_lines

    texts = source.read(**contexts.roles)
    extra = numbers("--temperatures", temperatures)
    destination = out.checked(texts)
    fit = logprobe.fit_temperature(
        choice.load(), texts, temperatures=extra, **contexts.options, **windows, progress=progress
    )
    figures = [("model", choice.model), ("result", fit.summary["sentence"]), *input_lines(fit.settings)]
    destination.deliver(fit.reliability if by == "bin" else fit.curve, figures)
    destination.draw(fit.plot)


@calibrate.command()
@with_groups
def length(
    *, source: SourceFlags, choice: ModelChoice, scoring: Scoring, out: PlottedOutput, progress: shared.Progress = None
) -> None:
    """Learn how perplexity depends on length. -o FILE.json keeps that for score --calibration.

    INPUT is 20 or more reference texts, or a folder of their saved scores.
    """
    from logprobe.analyses.calibration.length import check_enough
    from logprobe.results.lines import input_lines
    from logprobe.results.store import MANIFEST

    if source.inputs and len(source.inputs) == 1 and Path(source.inputs[0], MANIFEST).is_file():
        refuse_for_saved(choice, scoring, text=source.text)
        destination = out.checked(str(Path(source.inputs[0], MANIFEST)), more_formats=("json",))
        scores = logprobe.open(source.inputs[0])
    else:
        texts = source.read()
        destination = out.checked(texts, more_formats=("json",))
        check_enough(len(texts))
        scores = logprobe.score(choice.load(), texts, **scoring, progress=progress)
    fit = logprobe.fit_length(scores)
    reference = "{n_texts:,} texts; holds for {shortest:,} to {longest:,} tokens".format(**fit.summary)
    figures = [("model", fit.settings["model"]), ("reference", reference), ("result", fit.summary["sentence"])]
    figures += input_lines(scores.settings)
    if destination.is_page:
        destination.deliver_page(fit.save, fit.curve, figures)
    else:
        destination.deliver(fit.curve, figures)
    destination.draw(fit.plot)
