"""`logprobe filter`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from logprobe.cli import options as shared
from logprobe.cli.gathering import with_groups
from logprobe.cli.groups import Output
from logprobe.cli.options import option


@dataclass(frozen=True)
class RuleFlags:
    measure: Annotated[
        Literal["perplexity", "bits_per_byte"],
        option("Rules", "What values and percentiles are of.", show_default=True),
    ] = "perplexity"
    min_words: Annotated[int | None, option("Rules", "Remove shorter documents.")] = None
    max_repetition: Annotated[
        float | None, option("Rules", "Remove documents of which a larger share, from 0 to 1, repeats itself.")
    ] = None
    min_value: Annotated[float | None, option("Rules", "Remove documents with a lower value.")] = None
    max_value: Annotated[float | None, option("Rules", "Remove documents with a higher value.")] = None
    min_percentile: Annotated[float | None, option("Percentiles", "Remove those below it, from 0 to 100.")] = None
    max_percentile: Annotated[float | None, option("Percentiles", "Remove those above it.")] = None
    thirds: Annotated[bool, option("Percentiles", "Split what is kept into head, middle and tail.", "--thirds")] = False
    length_fair: Annotated[
        bool, option("Percentiles", "Compare each document with those of its length.", "--length-fair")
    ] = False
    within: Annotated[
        str | None, option("Percentiles", "Take them for each value of this column, such as file or meta.language.")
    ] = None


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
    guard_formulas: shared.GuardFormulas = False,
    progress: shared.Progress = None,
    model: Annotated[
        str | None, option("Model", "Where the model is now, if it has moved. It colours the samples.", "--model", "-m")
    ] = None,
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Keep a band of a scored corpus, or split it into head, middle and tail."""
    from logprobe.corpus.filtering.filter import filter_corpus
    from logprobe.corpus.filtering.rules import Rules
    from logprobe.corpus.filtering.scored import open_scored
    from logprobe.display.figures import plural

    scored = open_scored(folder)
    destination = Output(format=format, guard_formulas=guard_formulas).checked()
    tally = filter_corpus(
        scored,
        Rules(**asdict(rules)),
        output=output,
        removed=removed,
        report=report,
        guard_formulas=guard_formulas,
        model=model,
        trust_remote_code=trust_remote_code,
        progress=progress,
    )
    table = tally.by_outcome()
    counts = scored.counts
    n_kept = int(table.documents[table.outcome == "kept"].sum())
    aside = f", besides {plural(counts.n_set_aside, 'record')} set aside" if counts.n_set_aside else ""
    wrote = ", ".join(str(path) for path in (output, removed, report) if path)
    figures = [
        ("kept", f"{n_kept:,} of {plural(counts.n_documents, 'document')}{aside}"),
        (
            "wrote",
            wrote or "nothing: -o FOLDER writes the kept documents, --removed FILE the rest, --report FILE.html a page",
        ),
    ]
    destination.deliver(table, figures)
