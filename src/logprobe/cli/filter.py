"""`logprobe filter`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from logprobe.cli import options as shared
from logprobe.cli.corpus import ClusterFlags
from logprobe.cli.gathering import with_groups
from logprobe.cli.groups import Output
from logprobe.cli.options import option
from logprobe.core.errors import LogprobeError

_BOUNDS = ("min_value", "max_value", "min_percentile", "max_percentile")


@dataclass(frozen=True)
class RuleFlags:
    measure: Annotated[
        list[str] | None,
        option(
            "Rules",
            "A column of numbers to go by, ours or yours. May be repeated, each before its own bounds. By default "
            "ranks are by bits per byte, and values are perplexities.",
        ),
    ] = None
    drop_duplicates: Annotated[
        bool | None,
        option(
            "Duplicates",
            "Remove exact copies of an earlier document. On when ranking.",
            "--drop-duplicates/--no-drop-duplicates",
        ),
    ] = None
    min_words: Annotated[int | None, option("Rules", "Remove shorter documents.")] = None
    max_repetition: Annotated[
        float | None, option("Rules", "Remove those of which a larger share repeats itself. 0.5 when ranking.")
    ] = None
    max_padding: Annotated[
        float | None, option("Rules", "Remove those of which a larger share is runs of blanks. 0.1 when ranking.")
    ] = None
    max_unknown: Annotated[
        float | None, option("Rules", "Remove those with a larger share that the tokenizer lacks. 0.05 when ranking.")
    ] = None
    min_value: Annotated[list[float] | None, option("Rules", "Remove documents with a lower value.")] = None
    max_value: Annotated[list[float] | None, option("Rules", "Remove documents with a higher value. For ifd, 1.")] = (
        None
    )
    min_percentile: Annotated[list[float] | None, option("Percentiles", "Remove those below it, from 0 to 100.")] = None
    max_percentile: Annotated[list[float] | None, option("Percentiles", "Remove those above it.")] = None
    thirds: Annotated[bool, option("Percentiles", "Split what is kept into head, middle and tail.", "--thirds")] = False
    length_fair: Annotated[
        bool, option("Percentiles", "Compare each document with those of its length.", "--length-fair")
    ] = False
    within: Annotated[
        str | None, option("Percentiles", "Take them for each value of this column, such as file or meta.language.")
    ] = None
    max_documents: Annotated[int | None, option("Budget", "Keep at most this many documents.")] = None
    max_tokens: Annotated[int | None, option("Budget", "Keep documents while their tokens fit in this many.")] = None
    prefer: Annotated[
        Literal["lowest", "highest", "random"] | None,
        option("Budget", "What fills it first. By default the lowest bits per byte, or the highest ifd or log_ratio."),
    ] = None


class FilterCommand(TyperCommand):
    """The parser gathers each flag's values apart. This command gives each bound to the measure that it follows."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, flags = self.make_parser(ctx).parse_args(list(args))
        rest = super().parse_args(ctx, args)
        typed = [flag.name for flag in flags]
        n_measures = max(1, typed.count("measure"))
        for name in _BOUNDS:
            owners = [typed[:i].count("measure") - 1 for i, each in enumerate(typed) if each == name]
            if len(owners) in (0, n_measures):
                continue
            if owners[0] < 0 or len(set(owners)) < len(owners):
                raise LogprobeError(f"{name} must follow the --measure that it is for, and be given once for it.")
            values = dict(zip(owners, ctx.params[name], strict=True))
            ctx.params[name] = [values.get(i) for i in range(n_measures)]
        return rest


@with_groups
def filter(
    *,
    folder: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that `logprobe corpus` wrote.")],
    rules: RuleFlags,
    output: Annotated[
        Path | None,
        option("Output", "A new folder for the kept documents. Without it they are counted.", "--output", "-o"),
    ] = None,
    removed: Annotated[
        Path | None, option("Output", "A table of the removed documents, with their scores and the rule for each.")
    ] = None,
    report: Annotated[Path | None, option("Output", "An html file with the distribution and coloured samples.")] = None,
    format: shared.Format = None,
    guard_formulas: shared.GuardFormulas = None,
    progress: shared.Progress = None,
    inputs: Annotated[
        list[str] | None,
        option("Input", "Where the input is now, if it has moved or its URL is signed. May be repeated."),
    ] = None,
    cluster: ClusterFlags,
    model: Annotated[
        str | None, option("Model", "Where the model is now, if it has moved. It colours the samples.", "--model", "-m")
    ] = None,
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Pick documents of a scored corpus by rules, percentiles or a budget. The same command resumes."""
    from logprobe.core.wording import plural
    from logprobe.corpus.filtering.filter import filter_corpus
    from logprobe.corpus.scored import open_scored

    counts = open_scored(folder.expanduser()).counts
    destination = Output(format=format, guard_formulas=guard_formulas).checked()
    table = filter_corpus(
        folder,
        output,
        **asdict(rules),
        **asdict(cluster),
        removed=removed,
        report=report,
        guard_formulas=guard_formulas,
        inputs=inputs or None,
        model=model,
        trust_remote_code=trust_remote_code,
        progress=progress,
    )
    n_kept = int(table.documents[table.outcome == "kept"].sum())
    aside = f", besides {plural(counts.n_set_aside, 'record')} set aside" if counts.n_set_aside else ""
    wrote = ", ".join(str(path) for path in (output, removed, report) if path)
    figures = [
        ("measure", table.attrs["measure"]),
        ("kept", f"{n_kept:,} of {plural(counts.n_documents, 'document')}{aside}"),
        (
            "wrote",
            wrote or "nothing: -o FOLDER writes the kept documents, --removed FILE the rest, --report FILE.html a page",
        ),
    ]
    destination.deliver(table, figures)
