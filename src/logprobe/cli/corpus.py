"""`logprobe corpus`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.groups import Checkpoint, Scoring, with_groups
from logprobe.cli.options import option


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
    column: Annotated[str, option("Input", "The text's field.", "--column", "-c", show_default=True)] = "text",
    split: shared.Split = None,
    encoding: shared.Encoding = None,
    sheet: shared.Sheet = None,
    delimiter: shared.Delimiter = None,
    quoting: shared.Quoting = None,
    header_row: shared.HeaderRow = None,
    max_bytes: Annotated[int, option("Input", "A larger record is set aside.", show_default=True)] = 10_000_000,
    tokens: Annotated[bool, option("Output", "Also keep the score of every token.", "--tokens")] = False,
    shard_bytes: Annotated[
        int | None, option("Output", "About how much input goes into a shard. By default it grows with the corpus.")
    ] = None,
    progress: shared.Progress = None,
    workers: Annotated[int | None, option("Cluster", "Start this many Dask workers on this machine.")] = None,
    scheduler: Annotated[str | None, option("Cluster", "Use the Dask cluster at this address.")] = None,
    choice: Checkpoint,
    scoring: Scoring,
    mask_probability: shared.MaskProbability = None,
    seed: shared.MaskSeed = 0,
) -> None:
    """Score a corpus of any size into Parquet shards. The same command resumes."""
    from logprobe.cli.output import tell
    from logprobe.corpus.manifest import read_manifest
    from logprobe.display.figures import number, plural

    summary = logprobe.score_corpus(
        **asdict(choice),
        inputs=inputs,
        output=output,
        column=column,
        split=split,
        encoding=encoding,
        quoting=quoting,
        sheet=sheet,
        delimiter=delimiter,
        header_row=header_row,
        max_bytes=max_bytes,
        tokens=tokens,
        shard_bytes=shard_bytes,
        workers=workers,
        scheduler=scheduler,
        **asdict(scoring),
        mask_probability=mask_probability,
        seed=seed,
        progress=progress is not False,
    )
    used = read_manifest(Path(output.removeprefix("file://")).expanduser()).model
    read = f"{summary['n_read']:,} read = {summary['n_documents']:,} scored + {summary['n_set_aside']:,} set aside"
    resumed = f" ({summary['n_shards_resumed']:,} from an earlier run)" if summary["n_shards_resumed"] else ""
    tell(
        [
            ("model", f"{used['name']} ({used['dtype']})"),
            ("input", f"{plural(summary['n_files'], 'file')}, {plural(summary['n_tokens'], 'token')}"),
            ("records", read),
            ("pseudo-perplexity" if used["kind"] == "masked" else "perplexity", number(summary["perplexity"])),
            ("wrote", f"{plural(summary['n_shards'], 'shard')} in {output}{resumed}"),
        ]
    )
