"""`logprobe calibrate temperature` and `logprobe calibrate length`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.groups import ModelChoice, Source, with_groups
from logprobe.cli.options import option

calibrate = typer.Typer(no_args_is_help=True, help="Fit the best temperature, or how perplexity depends on length.")


@calibrate.command()
@with_groups
def temperature(
    source: Source,
    choice: ModelChoice,
    context_column: shared.ContextColumns = None,
    context: shared.Context = None,
    joiner: shared.Joiner = None,
    temperatures: Annotated[str | None, option("Scoring", "More points for the grid of 0.25 to 8: 0.9,1.1.")] = None,
    window: shared.Window = None,
    stride: shared.Stride = None,
    bos: shared.Bos = None,
    method: shared.Method = None,
    by: Annotated[
        Literal["temperature", "bin"], option("Output", "The curve, or the reliability diagram.")
    ] = "temperature",
    output: shared.Output = None,
    format: shared.Format = None,
    plot: shared.Plot = None,
) -> None:
    """Find the temperature with the lowest perplexity, from one pass through the model."""
    from logprobe.cli.inputs import numbers
    from logprobe.cli.output import Destination

    texts, extra = source.read(context_column=context_column), numbers("--temperatures", temperatures)
    destination = Destination(output, format, False, plot)
    destination.check(texts._table.paths)
    fit = logprobe.fit_temperature(
        choice.load(),
        texts,
        temperatures=extra,
        context=context,
        joiner=joiner,
        window=window,
        stride=stride,
        bos=bos,
        method=method,
    )
    destination.deliver(
        fit.reliability if by == "bin" else fit.curve, [("model", choice.model), ("result", fit.summary["sentence"])]
    )
    if plot is not None:
        fit.plot(plot)


@calibrate.command()
@with_groups
def length(
    source: Source,
    choice: ModelChoice,
    window: shared.Window = None,
    stride: shared.Stride = None,
    temperature: shared.Temperature = 1.0,
    bos: shared.Bos = None,
    eos: shared.Eos = False,
    method: shared.Method = None,
    output: Annotated[
        Path | None,
        option("Output", "A .json file for score --calibration; or a table of the curve.", "--output", "-o"),
    ] = None,
    format: shared.Format = None,
    plot: shared.Plot = None,
) -> None:
    """Learn how perplexity depends on length, from 20 or more reference texts or from their saved scores."""
    from logprobe.cli.output import Destination
    from logprobe.results.export import FORMATS
    from logprobe.results.length import check_enough
    from logprobe.results.store import MANIFEST

    destination = Destination(output, format, False, plot, ("json", *FORMATS))
    if source.inputs and len(source.inputs) == 1 and Path(source.inputs[0], MANIFEST).is_file():
        destination.check((str(Path(source.inputs[0], MANIFEST)),))
        scores = logprobe.open(source.inputs[0])
    else:
        texts = source.read()
        destination.check(texts._table.paths)
        check_enough(len(texts))
        scores = logprobe.score(
            choice.load(), texts, window=window, stride=stride, temperature=temperature, bos=bos, eos=eos, method=method
        )
    fit = logprobe.fit_length(scores)
    reference = "{n_texts:,} texts; holds for {shortest:,} to {longest:,} tokens".format(**fit.summary)
    figures = [("model", fit.settings["model"]), ("reference", reference), ("result", fit.summary["sentence"])]
    if output is not None and output.suffix.lower() == ".json":
        destination.deliver_page(fit.save, figures)
    else:
        destination.deliver(fit.curve, figures)
    if plot is not None:
        fit.plot(plot)
