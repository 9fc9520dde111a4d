"""`logprobe.score`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.display.figures import plural
from logprobe.display.progress import progress_bar
from logprobe.engine.probe import exact_paths
from logprobe.errors import LogprobeError, warn
from logprobe.models.encoding import Encoded, count_unknown, encode
from logprobe.models.loading import load
from logprobe.models.model import Model
from logprobe.models.template import render
from logprobe.ragged import Ints
from logprobe.results.gain import add_gain
from logprobe.results.rows import user_tables
from logprobe.results.scores import Scores
from logprobe.results.tables import build_tables
from logprobe.scoring.options import resolve, settings_of
from logprobe.scoring.tokens import score_tokens
from logprobe.text.characters import Characters
from logprobe.text.passages import passages_of


def score(
    model: Model | str | os.PathLike[str],
    texts: str | Iterable[Any],
    *,
    context: str | Iterable[str | None] | None = None,
    joiner: str | None = None,
    context_gain: bool = False,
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
        texts: A string, strings, lists of chat messages, or what `logprobe.read` returns. Any length will do, and an
            empty text gets a row of nulls.
        context: What comes before the texts and is not scored: one string, or one for each text.
        joiner: What goes between a context and its text, or between rows. By default a space, where one is due.
        context_gain: Also score each text without its context, and add how many bits the context saves.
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
        select: Masked models: how the analysed tokens are chosen: "random", "content" (rare and content words first)
            or "adaptive" (where a cheap first pass finds the text hard). Only the first gives a representative figure.
        seed: Masked models: fixes that choice.
        progress: Show a bar on long work. By default only in a terminal.
    """
    passages = passages_of(texts, context, joiner)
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
    if context_gain and (passages.leads is None or options.sampling != "none"):
        raise LogprobeError("context_gain needs a context, and every token scored. Give one, and no mask_probability.")
    if passages.conversations is None:
        characters, encoded = Characters(passages.texts), encode(model._vocabulary, passages.texts, passages.leads)
        token_options = options
    else:
        if model.kind == "masked" or bos is not None or word_boundary:
            raise LogprobeError("A conversation needs a causal chat model, with bos and word_boundary left unset.")
        chat = render(model._vocabulary, passages.conversations, model.name, end_of_turn=eos)
        passages, options = replace(passages, texts=chat.texts), replace(options, bos=chat.bos)
        characters, encoded = Characters(chat.texts, chat.spacers), chat.encoded
        token_options = replace(options, eos=False)  # the template has supplied the end tokens
    n_unknown = count_unknown(encoded, model._vocabulary, characters)
    _warn_of_unknown(model, n_unknown)
    paths = exact_paths(model, options.window)

    def tables_for(encoded: Encoded, label: str) -> tuple[dict[str, pd.DataFrame], dict[str, Any]]:
        with progress_bar(label, progress) as report:
            tokens = score_tokens(model, paths, encoded, passages.texts, token_options, report)
        return build_tables(characters, tokens, n_unknown, passages.parts, options.method, options.sampling)

    tables, summary = tables_for(encoded, "Scoring")
    if context_gain:
        alone, _ = tables_for(encode(model._vocabulary, passages.texts, None), "Scoring without context")
        summary |= add_gain(tables, alone)
    if (source := passages.source) is not None:
        if len(names := source._roles.column) > 1:
            tables["texts"].insert(1, "column", [str(names[i]) for i in source._column])
        parts = tables.pop("parts", None)
        tables |= user_tables(source, tables["texts"], tables["words"], parts)
    settings = settings_of(model, options, paths) | passages.settings
    return Scores(
        tables, summary, settings | {"context_gain": context_gain, "chat": passages.conversations is not None}
    )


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
