"""`logprobe corpus`."""

from typing import Annotated, Any

import typer

import logprobe
from logprobe.cli.groups import CONTEXTS, TABLES, Source, Steering
from logprobe.cli.options import Only, Progress, option, with_groups
from logprobe.cli.score import load_additions
from logprobe.corpus.options import ClusterOptions, CorpusOptions
from logprobe.engine.options import LoadOptions
from logprobe.results.settings import ScoringOptions
from logprobe.scoring.options import AdditionOptions


@with_groups
def corpus(
    *,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, globs, folders or URLs.")],
    output: Annotated[
        str, option("Output", "The folder for the shards, or that of a run to resume.", "--output", "-o")
    ],
    options: CorpusOptions,
    cluster: ClusterOptions,
    source: Annotated[Source, TABLES | CONTEXTS | {"split"}],
    model: LoadOptions,
    scoring: ScoringOptions,
    adding: Annotated[Steering, Only(AdditionOptions.model_fields.keys() - {"layers"})],
    progress: Progress = None,
) -> None:
    """Score a corpus of any size into Parquet shards. The same command resumes."""
    from logprobe.cli.output import tell
    from logprobe.core.wording import number, plural
    from logprobe.corpus.folder import open_corpus
    from logprobe.corpus.opening import describe_input
    from logprobe.io.names import local_path
    from logprobe.results.lines import input_lines
    from logprobe.results.runs import perplexity_name

    keywords: dict[str, Any] = source.contexts | {"model": model.model, "progress": progress is not False}
    for group in (options, cluster, source.columns, source.reading, model, scoring, load_additions(adding, model)):
        keywords |= group.changed()
    summary = logprobe.score_corpus(inputs=inputs, output=output, **keywords)
    scored = open_corpus(local_path(output, "The output"))
    used = scored.manifest.model
    read = f"{summary['n_read']:,} read = {summary['n_documents']:,} scored + {summary['n_set_aside']:,} set aside"
    resumed = f" ({summary['n_shards_resumed']:,} from an earlier run)" if summary["n_shards_resumed"] else ""
    tell(
        [
            ("model", f"{model.model} ({used['dtype']})"),
            ("input", f"{plural(summary['n_files'], 'file')}, {plural(summary['n_tokens'], 'token')}"),
            ("records", read),
            (perplexity_name(used), number(summary["perplexity"])),
            *input_lines(describe_input(scored)),
            ("wrote", f"{plural(summary['n_shards'], 'shard')} in {output}{resumed}"),
        ]
    )
