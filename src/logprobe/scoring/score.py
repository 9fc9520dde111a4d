"""`logprobe.score`."""

import os
from collections.abc import Iterable

import numpy as np

from logprobe.display.figures import plural
from logprobe.display.progress import progress_bar
from logprobe.engine.probe import exact_paths
from logprobe.errors import LogprobeError, warn
from logprobe.models.encoding import count_unknown, encode
from logprobe.models.loading import load
from logprobe.models.model import Model
from logprobe.ragged import Ints
from logprobe.results.scores import Scores
from logprobe.results.tables import build_tables
from logprobe.scoring.options import resolve, settings_of
from logprobe.scoring.tokens import score_tokens
from logprobe.text.characters import Characters
from logprobe.text.passages import passages_of


def score(
    model: Model | str | os.PathLike[str],
    texts: str | Iterable[str | None],
    *,
    context: str | Iterable[str | None] | None = None,
    joiner: str | None = None,
    window: int | None = None,
    stride: int | None = None,
    bos: bool | None = None,
    eos: bool = False,
    temperature: float = 1.0,
    entropy: bool = False,
    rank: bool = False,
    top_k: int = 0,
    word_boundary: bool = False,
    method: str | None = None,
    mask_probability: float | None = None,
    select: str = "random",
    seed: int = 0,
    progress: bool | None = None,
) -> Scores:
    """Score every token, word and text.

    Args:
        model: What `logprobe.load` returns, or a name or folder to load.
        texts: A string, or strings, of any length. An empty one gets a row of nulls.
        context: What comes before the texts and is not scored: one string, or one for each text.
        joiner: What goes between a context and its text. By default a space, where a writer would put one.
        window: The most tokens that the model sees at once. By default its context length, at most 4,096.
        stride: How many tokens apart the windows of a long text begin. By default half a window.
        bos: Causal models: begin with a start token, so that the first token is scored. By default if there is one.
        eos: Causal models: also score the end of the text.
        temperature: Divides the logits.
        entropy: Add the entropy of each prediction.
        rank: Add each token's rank, and top-1 and top-5 accuracy.
        top_k: Add this many of the likeliest tokens at each position.
        word_boundary: Causal models: add word scores with the correction of Pimentel & Meister (2024).
        method: Masked models: "word-l2r" (the default), "original", "whole-word" or "random".
        mask_probability: Masked models: the share of tokens to analyse (by default all), or with "random" the share
            to hide at once (by default 0.15).
        select: Masked models: how the analysed tokens are chosen.
        seed: Masked models: fixes that choice.
        progress: Show a bar on long work. By default only in a terminal.
    """
    passages = passages_of(texts, context, joiner)
    characters = Characters(passages.texts)
    model = as_model(model)
    options = resolve(
        model,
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
    encoded = encode(model._vocabulary, passages.texts, passages.leads)
    n_unknown = count_unknown(encoded, model._vocabulary, characters)
    _warn_of_unknown(model, n_unknown)
    paths = exact_paths(model, options.window)
    with progress_bar("Scoring", progress) as report:
        tokens = score_tokens(model, paths, encoded, passages.texts, options, report)
    tables, summary = build_tables(characters, tokens, n_unknown, options.method, options.sampling)
    return Scores(tables, summary, settings_of(model, options, paths) | passages.settings)


def as_model(model: object) -> Model:
    if isinstance(model, str | os.PathLike):
        return load(model)
    if not isinstance(model, Model):
        raise LogprobeError(
            f"The first argument is the model, not a {type(model).__name__}. "
            "Pass a name, or what logprobe.load(module, tokenizer=tokenizer) returns."
        )
    return model


def _warn_of_unknown(model: Model, n_unknown: Ints) -> None:
    if len(affected := np.flatnonzero(n_unknown)):
        warn(
            f"The tokenizer of {model.name} has no token for parts of {plural(len(affected), 'text')} (the first is "
            f"text {affected[0]}). It drops them or puts its unknown token there, which makes scores too good. "
            "The column n_unknown counts them."
        )
