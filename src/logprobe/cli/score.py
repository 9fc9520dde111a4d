"""`logprobe score`."""

from typing import Annotated, Literal

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.options import option
from logprobe.errors import warn

By = Literal["text", "word", "token"]


def score(
    inputs: shared.Inputs = None,
    text: shared.Texts = None,
    split: shared.Split = None,
    encoding: shared.Encoding = None,
    context: shared.Context = None,
    joiner: shared.Joiner = None,
    model: shared.ModelName = shared.DEFAULT_MODEL,
    revision: shared.Revision = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    window: shared.Window = None,
    stride: shared.Stride = None,
    temperature: shared.Temperature = 1.0,
    entropy: Annotated[bool, option("Scoring", "Add the entropy of each prediction.", "--entropy")] = False,
    rank: Annotated[bool, option("Scoring", "Add each token's rank, and top-1 and top-5 accuracy.", "--rank")] = False,
    top_k: Annotated[int, option("Scoring", "Add this many of the likeliest tokens at each position.")] = 0,
    bos: shared.Bos = None,
    eos: shared.Eos = False,
    word_boundary: Annotated[
        bool, option("Causal models", "Add word scores corrected for the word's end.", "--word-boundary")
    ] = False,
    method: shared.Method = None,
    mask_probability: Annotated[
        float | None, option("Masked models", "The share of tokens to analyse; with random, to hide at once (0.15).")
    ] = None,
    select: Annotated[str, option("Masked models", "How analysed tokens are chosen.", show_default=True)] = "random",
    seed: Annotated[int, option("Masked models", "Fixes that choice.", show_default=True)] = 0,
    by: Annotated[By | None, option("Output", "The table to write. By default a row for each text.")] = None,
    output: shared.Output = None,
    format: shared.Format = None,
) -> None:
    """Score every token, word and text."""
    from logprobe.cli.inputs import gather
    from logprobe.cli.output import Destination
    from logprobe.display import terminal
    from logprobe.display.figures import summary_lines

    destination = Destination(output, format)
    destination.check(inputs or [])
    texts = gather(inputs or [], text or [], split, encoding)
    scores = logprobe.score(
        logprobe.load(model, device=device, dtype=dtype, revision=revision, trust_remote_code=trust_remote_code),
        texts,
        context=context,
        joiner=joiner,
        window=window,
        stride=stride,
        bos=bos,
        eos=eos,
        temperature=temperature,
        entropy=entropy,
        rank=rank,
        top_k=top_k,
        word_boundary=word_boundary,
        method=method,
        mask_probability=mask_probability,
        select=select,
        seed=seed,
    )
    tables, label = scores._tables, "pseudo-perplexity" if scores.settings["kind"] == "masked" else "perplexity"
    picture = None if by else terminal.coloured_texts(tables["texts"], tables["tokens"], label)
    table = tables[f"{by or 'text'}s"]
    if by != "token" and (entropy or top_k):
        warn("Entropy and the likeliest tokens are in the token table. Add --by token to get them.")
    destination.deliver(table, summary_lines(scores.summary, scores.settings), picture)
