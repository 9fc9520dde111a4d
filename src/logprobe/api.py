"""`logprobe.score`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from logprobe.backends.model import Model
from logprobe.backends.torch.loading import load
from logprobe.bias.steering import BiasLike, steer
from logprobe.calibration.calibration import Calibration, as_calibration
from logprobe.display.progress import progress_bar
from logprobe.errors import LogprobeError
from logprobe.scores.scores import Scores
from logprobe.scoring.job import prepare
from logprobe.scoring.measures.frequency import frequency_columns
from logprobe.scoring.measures.gain import add_gain
from logprobe.scoring.measures.jacobian import jacobian_columns
from logprobe.scoring.measures.unigrams import Unigrams, checked_unigrams, counted
from logprobe.scoring.options import resolve
from logprobe.text.passages import passages_of
from logprobe.tokens.encoding import encode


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
    calibration: Calibration | str | os.PathLike[str] | None = None,
    unigrams: Unigrams | None = None,
    jacobian: bool = False,
    bias: BiasLike = None,
    bias_scale: float = 1.0,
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
        calibration: What `logprobe.fit_length` returns, or its file: add figures that are fair to a text's length.
        unigrams: What `logprobe.unigrams` returns: add SLOR, NormLP and PenLP, which allow for frequency and length.
        jacobian: Add the three readings of the Jacobian adjustment. None is length-invariant; use `calibration`.
        bias: Which of the head's biases `bias_scale` acts on, as in `logprobe.generate`.
        bias_scale: 1 is the untouched model, and 0 removes the bias.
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
    if (unigrams is not None or jacobian) and options.sampling != "none":
        raise LogprobeError("unigrams and jacobian need every token scored. Leave mask_probability and random out.")
    if unigrams is not None:
        unigrams = checked_unigrams(unigrams, model)
    job, steering = prepare(model, passages, options), steer(model, bias, bias_scale)
    settings = job.settings() | steering.settings | {"context_gain": context_gain}
    if calibration is not None:
        calibration = as_calibration(calibration)
        calibration._check(settings)

    with progress_bar("Scoring", progress) as report:
        tables, summary = job.scored(report, steering)
    if context_gain:
        bare = replace(job, encoded=encode(model._vocabulary, passages.texts, None))
        with progress_bar("Scoring without context", progress) as report:
            summary |= add_gain(tables, bare.scored(report, steering)[0])
    if calibration is not None:
        tables["texts"] = calibration._applied(tables["texts"])
    if unigrams is not None:
        tables["texts"] = tables["texts"].assign(**frequency_columns(tables, unigrams.logprobs, options.eos))
    if jacobian:
        tables["texts"] = tables["texts"].assign(**jacobian_columns(tables))
    return job.scores(tables, summary, settings)


def as_model(model: object) -> Model:
    if isinstance(model, str | os.PathLike):
        return load(model)
    if not isinstance(model, Model):
        raise LogprobeError(
            f"The first argument is the model, not a {type(model).__name__}. "
            "Pass a name, or what logprobe.load(module, tokenizer=tokenizer) returns."
        )
    return model


def unigrams(model: Model | str | os.PathLike[str], texts: str | Iterable[Any]) -> Unigrams:
    """Count the model's tokens in a corpus, for `unigrams=` of `score` and `pairs` or `bias=` of `generate`."""
    passages = passages_of(texts, None, None)
    if passages.conversations is not None:
        raise LogprobeError("Unigrams are counted in plain texts. Give the messages' content.")
    model = as_model(model)
    return counted(model, model._vocabulary.tokenize(passages.texts).ids)
