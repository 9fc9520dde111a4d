"""`logprobe corpus`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.gathering import Takes, with_groups
from logprobe.cli.groups import Contexts, ModelChoice, TableFlags
from logprobe.cli.measures import AdditionFlags, MeasureFlags
from logprobe.cli.options import option


@dataclass(frozen=True)
class CorpusFlags:
    column: Annotated[str, option("Input", "The text's field.", "--column", "-c", show_default=True)] = "text"
    split: shared.Split = None
    max_bytes: Annotated[int, option("Input", "A larger record is set aside.", show_default=True)] = 10_000_000
    tokens: Annotated[bool, option("Output", "Also keep the score of every token.", "--tokens")] = False
    shard_bytes: Annotated[
        int | None, option("Output", "About how much input goes into a shard. By default it grows with the corpus.")
    ] = None


@dataclass(frozen=True)
class ClusterFlags:
    workers: Annotated[int | None, option("Cluster", "Start this many Dask workers on this machine.")] = None
    scheduler: Annotated[str | None, option("Cluster", "Use the Dask cluster at this address.")] = None


@with_groups
def corpus(
    *,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Files, globs, folders or URLs.",
        ),
    ],
    output: Annotated[
        str, option("Output", "The folder for the shards, or that of a run to resume.", "--output", "-o")
    ],
    flags: CorpusFlags,
    cluster: ClusterFlags,
    tables: TableFlags,
    contexts: Contexts,
    choice: ModelChoice,
    scoring: Annotated[dict[str, Any], Takes()],
    measuring: MeasureFlags,
    adding: AdditionFlags,
    bias: shared.BiasName = None,
    bias_scale: shared.BiasScale = 1.0,
    progress: shared.Progress = None,
) -> None:
    """Score a corpus of any size into Parquet shards. The same command resumes."""
    from logprobe.cli.output import tell
    from logprobe.core.wording import number, plural
    from logprobe.corpus.opening import first_document
    from logprobe.corpus.scored import open_scored
    from logprobe.results.lines import input_lines
    from logprobe.results.runs import perplexity_name

    options = asdict(choice) | asdict(flags) | asdict(cluster) | asdict(tables) | scoring
    options |= contexts.roles | contexts.options | measuring.options | {"reference": measuring.reference}
    options |= adding.options(choice.stored()) | {"bias": bias, "bias_scale": bias_scale}
    summary = logprobe.score_corpus(inputs=inputs, output=output, **options, progress=progress is not False)
    scored = open_scored(Path(output.removeprefix("file://")).expanduser())
    used = scored.manifest.model
    read = f"{summary['n_read']:,} read = {summary['n_documents']:,} scored + {summary['n_set_aside']:,} set aside"
    resumed = f" ({summary['n_shards_resumed']:,} from an earlier run)" if summary["n_shards_resumed"] else ""
    tell(
        [
            ("model", f"{choice.model} ({used['dtype']})"),
            ("input", f"{plural(summary['n_files'], 'file')}, {plural(summary['n_tokens'], 'token')}"),
            ("records", read),
            (perplexity_name(used), number(summary["perplexity"])),
            *input_lines(first_document(scored)),
            ("wrote", f"{plural(summary['n_shards'], 'shard')} in {output}{resumed}"),
        ]
    )
