"""`logprobe evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import logprobe
from logprobe.analyses.options import EvaluationOptions
from logprobe.cli.compare import parse_limit
from logprobe.cli.groups import ResultOutput, Source
from logprobe.cli.models import Models, exit_if_failed
from logprobe.cli.options import Progress, option, with_groups
from logprobe.core.errors import LogprobeError
from logprobe.io.writing.atomic import reserve

if TYPE_CHECKING:
    from rich.console import RenderableType

_TASKS = "Files, globs or folders of questions, pairs or text; TOML suites; or tasks of lm-evaluation-harness."
_LIMIT = "Exit with 1 if a figure is past this, as in accuracy=0.5 or arc:delta_accuracy=-0.02. May be repeated."


@with_groups
def evaluate(
    *,
    tasks: Annotated[list[str], typer.Argument(metavar="TASK...", help=_TASKS)],
    choice: Models,
    options: EvaluationOptions,
    limit: Annotated[list[str] | None, option("Output", _LIMIT)] = None,
    by: Annotated[
        Literal["row", "difference", "group", "contamination"] | None,
        option("Output", "The table to write. By default a row for each model, task and metric."),
    ] = None,
    out: ResultOutput,
    progress: Progress = None,
) -> None:
    """Run checkpoints or models on several tasks: one table, a curve for each task, and a gate."""
    limits = dict(map(parse_limit, limit or []))
    choice, source = choice.with_strays(Source(inputs=tasks), open_runs=True)
    if not source.inputs:
        raise LogprobeError("Those are all models. Give a task too, such as a file of questions.", kind="no input")
    models = choice.each(open_runs=True)
    destination = out.checked()
    if options.folder:
        reserve(Path(options.folder).expanduser(), "--folder")
    options = options.replace(contamination=options.contamination or by == "contamination")
    result = logprobe.evaluate(models, source.inputs, **dict(options), limits=limits, progress=progress)
    destination.deliver_result(result, by, picture=lambda: _overview(result))
    exit_if_failed(result)
    if not result.passed:
        raise typer.Exit(1)


def _overview(result: "logprobe.Evaluation") -> "RenderableType":
    from logprobe.results.display import terminal

    return terminal.rows(result.overview())
