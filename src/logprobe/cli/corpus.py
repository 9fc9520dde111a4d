"""`logprobe corpus`."""

from typing import Annotated

import typer

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.options import option


def corpus(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Files, globs, folders or URLs of jsonl, Parquet, csv, tsv or text, plain or compressed.",
        ),
    ],
    output: Annotated[
        str, option("Output", "The folder for the shards, or that of a run to resume.", "--output", "-o")
    ],
    column: Annotated[str, option("Input", "The text's field.", "--column", "-c", show_default=True)] = "text",
    split: shared.Split = None,
    encoding: shared.Encoding = None,
    quoting: shared.Quoting = None,
    max_bytes: Annotated[int, option("Input", "A larger record is set aside.", show_default=True)] = 10_000_000,
    tokens: Annotated[bool, option("Output", "Also keep the score of every token.", "--tokens")] = False,
    shard_bytes: Annotated[
        int | None, option("Output", "About how much input goes into a shard. By default it grows with the corpus.")
    ] = None,
    progress: Annotated[bool, option("Output", "Show documents, tokens a second and time left.")] = True,
    workers: Annotated[int | None, option("Cluster", "Start this many Dask workers on this machine.")] = None,
    scheduler: Annotated[str | None, option("Cluster", "Use the Dask cluster at this address.")] = None,
    model: shared.ModelName = shared.DEFAULT_MODEL,
    revision: shared.Revision = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    window: shared.Window = None,
    stride: shared.Stride = None,
    temperature: shared.Temperature = 1.0,
    bos: shared.Bos = None,
    eos: shared.Eos = False,
    method: shared.Method = None,
    mask_probability: Annotated[
        float | None, option("Masked models", "The share of each document's tokens to analyse.")
    ] = None,
    seed: Annotated[int, option("Masked models", "Fixes which those are.", show_default=True)] = 0,
) -> None:
    """Score a corpus of any size into Parquet shards. The same command resumes."""
    from pathlib import Path

    from logprobe.cli.output import tell
    from logprobe.corpus.manifest import read_manifest
    from logprobe.display.figures import number, plural

    summary = logprobe.score_corpus(
        model,
        inputs,
        output,
        column=column,
        split=split,
        encoding=encoding,
        quoting=quoting,
        max_bytes=max_bytes,
        tokens=tokens,
        shard_bytes=shard_bytes,
        workers=workers,
        scheduler=scheduler,
        device=device,
        dtype=dtype,
        revision=revision,
        trust_remote_code=trust_remote_code,
        window=window,
        stride=stride,
        bos=bos,
        eos=eos,
        temperature=temperature,
        method=method,
        mask_probability=mask_probability,
        seed=seed,
        progress=progress,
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
