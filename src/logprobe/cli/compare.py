"""`logprobe compare`."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.designs import has_regions
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import WINDOWS, Contexts, PlottedOutput, SourceFlags, refuse_for_saved
from logprobe.cli.options import option
from logprobe.core.errors import LogprobeError, warn
from logprobe.engine.stored import Stored

if TYPE_CHECKING:
    from rich.console import RenderableType

By = Literal["model", "group", "text", "word", "token", "row", "region"]


@dataclass(frozen=True)
class Models:
    model: Annotated[
        list[str] | None, option("Model", "The reference, then each other model, or its saved run.", "--model", "-m")
    ] = None
    name: Annotated[list[str] | None, option("Model", "What to call each model.")] = None
    dtype: Annotated[list[str] | None, option("Model", "One for all models, or one for each.")] = None
    revision: Annotated[list[str] | None, option("Model", "One for all models, or one for each.")] = None
    tokenizer: Annotated[str | None, option("Model", "One for all models. By default each has its own.")] = None
    device: shared.Device = None
    trust_remote_code: shared.TrustRemoteCode = False

    def or_saved(self, source: SourceFlags) -> tuple["Models", SourceFlags]:
        """Without -m, inputs that are saved scores stand for the models, and are no texts to read."""
        inputs = source.inputs or []
        if self.model or not any(map(_is_saved, inputs)):
            return self, source
        for folder in (each for each in inputs if not _is_saved(each)):
            logprobe.open(folder)  # which says what is wrong with it
        refuse_for_saved(dtype=self.dtype, revision=self.revision, tokenizer=self.tokenizer, text=source.text)
        return replace(self, model=inputs), replace(source, inputs=None)

    def each(self, least: int = 2) -> list[Any]:
        from logprobe.corpus.opening import is_run, scores_of_run

        lists: list[list[Any]] = [self.model or [shared.DEFAULT_MODEL], self.revision or [None], self.dtype or [None]]
        if (count := max(map(len, lists))) < least or any(len(each) not in (1, count) for each in lists):
            several = "two or more" if least > 1 else "the"
            raise LogprobeError(
                f"Name {several} models with -m. Give --dtype and --revision once, or once for each: "
                "-m NAME --dtype float32 --dtype bfloat16 compares one model with itself."
            )
        names: list[Any] = self.name or [None] * count
        if len(names) != count or "" in names:
            raise LogprobeError(f"There are {count} models, so give --name {count} times, or leave it out.")
        models: list[Any] = []
        for source, revision, dtype, name in zip(*(own * (count // len(own)) for own in lists), names, strict=True):
            if _is_saved(source):
                models.append(scores_of_run(source) if is_run(source) else logprobe.open(source))
                models[-1].settings["model"] = name or models[-1].settings["model"]
            else:
                models.append(Stored(source, self.tokenizer, self.device, dtype, revision, self.trust_remote_code))
                models[-1] = replace(models[-1], name=name)
        return models


@dataclass(frozen=True)
class Regions:
    order: Annotated[
        list[str] | None, option("Tables", "For a word or region in each row: its position. --group names its text.")
    ] = None
    region_marker: shared.RegionMarker = None
    position: Annotated[list[str] | None, option("Tables", "A column with the critical word's number, from 1.")] = None

    def roles(self, group: list[str] | None) -> dict[str, Any]:
        """What to pass to `read`."""
        return asdict(self) | {"group": self.order and group}


@with_groups
def compare(
    *,
    source: SourceFlags,
    contexts: Contexts,
    group: Annotated[list[str] | None, option("Tables", "A column to give a verdict by. May be repeated.")] = None,
    layout: Regions,
    choice: Models,
    scoring: Annotated[dict[str, Any], Takes(*WINDOWS, "eos")],
    limit: Annotated[
        list[str] | None, option("Output", "Exit with 1 if a figure is past this, as in kl=0.01. May be repeated.")
    ] = None,
    by: Annotated[By | None, option("Output", "The table to write. By default a row for each model.")] = None,
    out: PlottedOutput,
    progress: shared.Progress = None,
) -> None:
    """Rank models by bits per byte on the same texts. Without -m, INPUT is two or more saved runs."""
    from logprobe.analyses.comparing.review import group_names, verdict_lines
    from logprobe.results.lines import input_lines
    from logprobe.results.runs import stacked_runs

    limits = dict(map(_limit, limit or []))
    choice, source = choice.or_saved(source)
    models = choice.each()
    has_input = bool(source.inputs or source.text)
    if not has_input and all(isinstance(each, logprobe.Scores) for each in models):
        refuse_for_saved(contexts, scoring, layout)
    texts = None
    if has_input or not any(isinstance(each, logprobe.Scores) for each in models):
        texts = source.read(**contexts.roles, **layout.roles(group))
    if layout.order:  # then the groups are the texts
        group = None
    if by == "region" and texts is not None and not has_regions(texts):
        raise LogprobeError("These texts have no regions. Read them with --order, --region-marker or --position.")
    destination = out.checked(texts, more_formats=("html",))
    result = logprobe.compare(
        models,
        texts,
        group=group,
        limits=limits,
        **contexts.options,
        **scoring,
        as_typed=source.as_typed,
        progress=progress,
    )

    figures = [("reference", result.models.sentence[0]), *verdict_lines(result.models, result.summary)]
    figures += input_lines(result.scores[0].settings)
    if by != "group":
        in_groups = zip(group_names(result.groups), result.groups.itertuples(), strict=False)
        figures += [_group_line(name, row) for name, row in in_groups][:100]
    if destination.is_page:
        destination.deliver_page(result.to_html, result.texts, figures)
    elif by == "token" and result.tokens.empty:
        warn("Tokens are compared only between models that run in step on one vocabulary, so these are the words.")
        destination.deliver(result.words, figures)
    elif by in ("row", "region"):
        destination.deliver(stacked_runs(result.scores, by), figures)
    elif by is not None:
        destination.deliver(getattr(result, f"{by}s"), figures)
    else:
        destination.deliver(result.models, figures, _overview(result), is_whole=True)
    destination.draw(result.plot)
    if not result.passed:
        raise typer.Exit(1)


def _is_saved(folder: str) -> bool:
    from logprobe.corpus.opening import is_run
    from logprobe.results.store import MANIFEST

    return Path(folder, MANIFEST).expanduser().is_file() or is_run(folder)


def _limit(typed: str) -> tuple[str, float]:
    name, _, value = typed.partition("=")
    try:
        return name.strip().replace("-", "_"), float(value)
    except ValueError:
        raise LogprobeError(f"--limit takes a figure and a number, as in 'kl=0.01', not {typed!r}.") from None


def _group_line(name: str, row: Any) -> tuple[str, str]:
    interval = f" ({row.ci_low:+.2g} to {row.ci_high:+.2g})" if row.ci_low <= row.ci_high else ""
    return f"  {name:.30}", f"{row.model}: {row.verdict}, {row.delta_bits_per_byte:+.2g} bits per byte{interval}"


def _overview(result: "logprobe.Comparison") -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    from logprobe.analyses.comparing.review import review_tables, verdict_lines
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
