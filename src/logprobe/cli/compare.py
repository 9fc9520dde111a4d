"""`logprobe compare`."""

import os
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.groups import CONTEXTS, MEDIA, TEXTS, WINDOWS, ResultOutput, Source, refuse_for_saved
from logprobe.cli.models import ModelsOrRuns
from logprobe.cli.options import Only, with_groups
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.options import Options, option
from logprobe.results.settings import ScoringOptions

if TYPE_CHECKING:
    from rich.console import RenderableType

_LAYOUT = Only({"order", "region_marker", "position"})


class Verdicts(Options):
    """The flags that say what a comparison is judged by, and which of its tables is written."""

    group: list[str] | None = option(
        None, "A column to give a verdict by. May be repeated. With --order it names each row's text.", "Tables"
    )
    limit: list[str] | None = option(
        None, "Exit with 1 if a figure is past this, as in kl=0.01. May be repeated.", "Output"
    )
    by: Literal["model", "group", "text", "word", "token", "row", "region"] | None = option(
        None, "The table to write. By default a row for each model.", "Output"
    )


@with_groups
def compare(
    *,
    source: Annotated[Source, TEXTS | CONTEXTS | MEDIA | _LAYOUT],
    choice: ModelsOrRuns,
    scoring: Annotated[ScoringOptions, Only({*WINDOWS, "eos"})],
    asked: Verdicts,
    out: ResultOutput,
    progress: shared.Progress = None,
) -> None:
    """Rank models by bits per byte on the same texts. Without -m, INPUT is two or more saved runs."""
    from logprobe.analyses.comparing.compare import reply_not_comparable
    from logprobe.inputs.arrangement import arrangement_of
    from logprobe.results.replies import is_reply

    files = [*filter(os.path.isfile, choice.model or ()), *(() if source.column else source.inputs or ())[:1]]
    if any(map(is_reply, files)):
        raise reply_not_comparable()
    limits = dict(map(parse_limit, asked.limit or []))
    choice, source = choice.or_saved(source)
    models = choice.models_or_scores(least=2)
    is_saved = [isinstance(each, logprobe.Scores) for each in models]
    has_input = bool(source.inputs or source.text)
    if not has_input and all(is_saved):
        refuse_for_saved(scoring, **{name: name in source.changed() for name in sorted(CONTEXTS | MEDIA | _LAYOUT)})
    group = asked.group
    if source.order:  # then the groups are the texts
        source, group = source.replace(group=group), None
    texts = source.read() if has_input or not any(is_saved) else None
    if asked.by == "region" and texts is not None and not arrangement_of(texts).has_regions:
        wording = "These texts have no regions. Read them with --order, --region-marker or --position."
        raise LogprobeError(wording, kind="no regions", option="by")
    destination = out.checked(more_formats=("html",))

    options = source.contexts | source.media | scoring.changed()
    result = logprobe.compare(
        models, texts, group=group, limits=limits, as_typed=source.as_typed, progress=progress, **options
    )
    by = asked.by
    if by == "token" and result.tokens.empty and not destination.is_page:
        wording = "Tokens are compared only between models that run in step on one vocabulary, so these are the words."
        warn(wording, kind="no KL", option="by")
        by = "word"
    destination.deliver_result(result, by, picture=lambda: _overview(result), is_whole=True)
    if not result.passed:
        raise typer.Exit(1)


def parse_limit(typed: str) -> tuple[str, float]:
    """Return the figure and the number. A task's name may come before the figure, and stays as it is typed."""
    name, _, value = typed.rpartition("=")
    task, colon, figure = name.strip().rpartition(":")
    try:
        return task + colon + figure.replace("-", "_"), float(value)
    except ValueError:
        wording = "--limit takes a figure and a number, as in 'kl=0.01', not {typed!r}."
        raise LogprobeError(wording, kind="bad value", option="limit", typed=typed) from None


def _overview(result: "logprobe.Comparison") -> "RenderableType":
    """Return what a terminal shows: the verdicts, the report's tables, the models, and where they differ most."""
    from rich.console import Group
    from rich.text import Text

    from logprobe.analyses.comparing.comparison import review_tables, verdict_lines
    from logprobe.results.display import terminal
    from logprobe.results.lines import input_lines

    lines = verdict_lines(result.models, result.summary) + input_lines(result.scores[0].settings)
    parts: list[RenderableType] = [terminal.figures(lines)]
    for title, table in review_tables(result.groups, result.texts):
        parts.append(Group(Text(title, "bold"), terminal.rows(table)))
    models = result.models.sort_values("rank").rename(columns={"delta_bits_per_byte": "delta"})
    parts.append(terminal.rows(models[["rank", "model", "bits_per_byte", "delta", "ci_low", "ci_high", "perplexity"]]))
    if len(shared_vocabulary := models.dropna(subset="kl_max")):
        columns = ["model", "kl", "kl_median", "kl_p99", "kl_max", "top1_agreement"]
        parts.append(terminal.rows(shared_vocabulary[columns]))
    places = result.disagreements(5).query("delta_bits != 0")[["model", "before", "word", "delta_bits"]]
    if len(places):
        places = places.assign(before=places.before.replace("", "(the start)")).iloc[:, int(len(models) == 2) :]
        parts.append(terminal.rows(places.rename(columns={"before": "they differ most after"})))
    return Group(*[piece for part in parts for piece in ("", part)][1:])
