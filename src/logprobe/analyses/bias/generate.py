"""`logprobe.generate` and `logprobe.logits_processor`, which continue prompts with a bias of the head scaled."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from transformers import LogitsProcessor

from logprobe.analyses.bias.biases import BiasLike, logit_shift, resolve_bias, steer
from logprobe.analyses.bias.results import Generation
from logprobe.analyses.options import SamplingOptions
from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError, Place, warn
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.engine.protocol import Backend, Model, ProgressCallback
from logprobe.engine.torch.backend import TorchBackend, as_torch
from logprobe.engine.torch.generation import Decoding, ShiftProcessor, exact_strategy, generate_rows
from logprobe.inputs.characters import Characters
from logprobe.inputs.documents import Documents, input_settings, make_documents
from logprobe.inputs.joining import before_blank
from logprobe.inputs.tokens.encoding import encode
from logprobe.inputs.tokens.tokenizing import (
    check_markers,
    choose_start_ids,
    decode_ids,
    render_prompts,
    strip_last_space,
    typed_marker_notes,
)
from logprobe.inputs.tokens.vocabulary import Pieces
from logprobe.results.confidence import N_ALTERNATIVES
from logprobe.results.display.terminal import progress_bar
from logprobe.results.lines import first_prompt
from logprobe.results.rows import beside_rows
from logprobe.results.settings import ScoringOptions
from logprobe.results.tables import Tables, build_tables, outline_of
from logprobe.scoring.driver import score_tokens
from logprobe.scoring.job import check_tokens, model_settings
from logprobe.scoring.measures.confidence import add_confidence_of_ids
from logprobe.scoring.objectives import check_special_tokens, objective_for, optimize_for_length, sees_ahead


def generate(
    model: ModelLike,
    prompts: str | Iterable[str | None],
    *,
    bias: BiasLike = None,
    bias_scale: float = 1.0,
    max_new_tokens: int = 60,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 0.9,
    seed: int = 0,
    markers: bool | None = None,
    as_typed: bool = False,
    progress: bool | None = None,
) -> Generation:
    """Continue each prompt, with a bias of the head turned down or up. The model's weights are never edited.

    Args:
        prompts: A string, strings, or what `logprobe.read` returns. An empty one starts a text. A conversation goes
            on in its last message if that is the assistant's, and else in a new turn.
        bias: "norm", "output" or "mean_hidden", by default the first that the head has. Or a `logprobe.head_bias`
            result, or one of its entries; or `logprobe.unigrams`, for plain logit adjustment.
        bias_scale: 1 is the untouched model, and 0 removes the bias.
        max_new_tokens: A text that outgrows the model's context goes on from its last half.
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Sample from this many of the likeliest tokens. 0 sets no limit.
        top_p: Sample from the fewest tokens that hold this much probability.
        seed: The same prompts, options and seed give the same text on one machine.
        markers: Read a typed special token as that token, as in a prompt that a chat template has rendered.
        as_typed: Keep a space or a blank at a prompt's end, and check for no slips.
    """
    options = SamplingOptions(
        max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    documents = make_documents(prompts, None, None, as_typed, "prompts").text_only("generate")
    backend = as_generator(model, "generate")
    strings, rows = _prompt_rows(backend, documents, markers)
    steered, steering = steer(backend, bias, bias_scale)
    with progress_bar("Generating", progress) as report:
        new = generate_rows(steered, exact_strategy(backend), rows, Decoding(**dict(options)), report)
    with progress_bar("Scoring", progress) as report:
        scored = _score_continuations(steered, rows, new, report)

    counts = list(map(len, new))
    columns: dict[str, Any] = {"prompt": strings, "continuation": backend.vocabulary.decode(new), "n_tokens": counts}
    columns |= dict(scored["texts"][["logprob", "perplexity"]].join(scored["texts"].loc[:, "probability":]).items())
    table = texts = pd.DataFrame(columns).reset_index(names="text_id")
    if documents.source is not None and documents.source.has_own_rows:
        table = beside_rows(documents.source, texts.drop(columns="prompt"))
    figures = {name: None if math.isnan(value) else value for name, value in diversity(new).items()}
    summary = {"n_prompts": len(rows), "n_tokens": sum(counts)} | figures
    settings = model_settings(backend) | steering | input_settings(documents.source)
    settings |= {"first_text": first_prompt(documents), **dict(options)}
    return Generation(scored | {"table": table, "texts": texts}, summary, settings)


def _score_continuations(backend: Backend, prompts: list[Ints], new: list[Ints], report: ProgressCallback) -> Tables:
    """Score the very ids that were written, as an API does: before the temperature and any truncation."""
    backend = backend.starting_with(())  # the prompts have theirs
    options = ScoringOptions(top_k=min(N_ALTERNATIVES, backend.n_logits))
    objective = objective_for(backend, options, has_context=True)
    objective = optimize_for_length(objective, max(map(len, prompts), default=0) + max(map(len, new), default=0))
    documents = Documents([], ids=new, context_ids=prompts, as_typed=True)
    characters, texts, encoded = decode_ids(backend.vocabulary, documents, backend.n_logits)
    tokens = score_tokens(objective, encoded, texts, report)
    outline = outline_of(characters, tokens.text, tokens.start, tokens.end, None)
    tables, _ = build_tables(outline, tokens, np.zeros(len(new), np.int64), "causal", "none")
    add_confidence_of_ids(tables, backend.vocabulary)
    return tables


def logits_processor(model: Model, *, bias: BiasLike = None, bias_scale: float) -> LogitsProcessor:
    """Return the steering of `logprobe.generate` for your own call: `module.generate(…, logits_processor=[this])`.

    It expects the model's own logits. transformers runs it before temperature, top-k and top-p, but after a
    repetition penalty, so pass such a penalty as a later processor.
    """
    backend = as_torch(as_backend(model), "logits_processor")
    chosen = resolve_bias(backend, bias)
    if chosen.effect is None:
        wording = f"What the {chosen.name} bias adds depends on the text, so logits can't undo it. Use another."
        raise LogprobeError(wording, kind="bad value", option="bias")
    return ShiftProcessor(steer(backend, chosen, bias_scale)[0].shift or logit_shift(backend, chosen, 1))


def as_generator(model: ModelLike, verb: str) -> TorchBackend:
    """Return the model's back end, and refuse one that can't continue a text."""
    backend = as_torch(as_backend(model), verb)
    if sees_ahead(backend):
        wording = (
            "{model} is masked, and can't continue a text. Use a causal model such as openai-community/gpt2, "
            "or fill a blank with logprobe predict."
        )
        raise LogprobeError(wording, kind="wrong kind of model", model=backend.name)
    return backend


def _prompt_rows(backend: TorchBackend, documents: Documents, markers: bool | None) -> tuple[list[str], list[Ints]]:
    """Return each prompt as a string, and as the tokens that the model gets, with start tokens or a chat's markers."""
    vocabulary = backend.vocabulary
    if is_chat := documents.conversations is not None:
        documents, notes = render_prompts(vocabulary, documents, backend.name, markers)
        texts = [text.rstrip(" ") for text in documents.texts]
    else:
        check_markers(vocabulary, documents, backend.name, markers)
        notes = [] if markers else typed_marker_notes(vocabulary, documents)
        texts = documents.texts
        if not documents.as_typed:
            texts = [strip_last_space(vocabulary, before_blank(text) or text) for text in texts]
    for note in notes:
        warn(note)
    if documents.ids is None:
        pieces = tokenize_prompts(backend, texts, documents.leads, bool(markers) or is_chat)
        rows = np.split(pieces.ids, np.cumsum(pieces.counts))[:-1]
    else:
        _, texts, encoded = decode_ids(vocabulary, documents)
        rows = np.split(encoded.ids, encoded.bounds[1:])[:-1]
    if not is_chat:
        start = choose_start_ids(vocabulary, documents, markers)
        rows = [row[len(start) :] if tuple(row[: len(start)]) == start else row for row in rows]
        rows = prepend_start(backend.starting_with(start), rows)
    check_lengths(backend, rows)
    return texts, rows


def tokenize_prompts(backend: TorchBackend, texts: list[str], leads: list[str] | None, markers: bool) -> Pieces:
    """Tokenize each text after its lead. Scoring gives a blank text no tokens, but here its spaces are the prompt."""
    check_tokens(backend, encode(backend.vocabulary, texts, leads, markers), Characters(texts))
    return backend.vocabulary.tokenize(list(map(str.__add__, leads, texts)) if leads else texts, markers)


def prepend_start(backend: TorchBackend, rows: list[Ints]) -> list[Ints]:
    start = np.array(check_special_tokens(backend, backend.vocabulary.start_ids), np.int64)
    return [np.concatenate([start, row]) for row in rows]


def check_lengths(backend: TorchBackend, rows: list[Ints]) -> None:
    """Refuse a prompt that has no token, or that fills the model's context."""
    limit = backend.context_length
    for i, row in enumerate(rows):
        if not len(row):
            wording = "{place:capital} is empty, and {model} has no start token. Give it a word."
            raise LogprobeError(wording, kind="no start token", place=Place("prompt", i), model=backend.name)
        if limit is not None and len(row) >= limit:
            raise LogprobeError(
                "{place:capital} has {count:,} tokens, and the context of {model} holds {limit:,}, "
                "which leaves no room to continue it. Shorten it.",
                kind="prompt too long",
                place=Place("prompt", i),
                count=len(row),
                model=backend.name,
                limit=limit,
            )


def diversity(rows: list[Ints], frequent: Ints | None = None) -> dict[str, float]:
    """Return how varied the continuations are. The figures count tokens, so they mean the same in every script.

    `distinct_n` is the share of different n-grams among all, `repetition` the share of 4-grams that occurred earlier in
    their own row, and `zipf_slope` the slope of log count on log rank. A figure that can't be had is NaN.
    """
    grams = {n: [sliding_window_view(row, n) for row in rows if len(row) >= n] for n in range(1, 5)}
    figures = {f"distinct_{n}": _share_distinct([np.concatenate(own)] if own else []) for n, own in grams.items()}
    figures["repetition"] = 1 - _share_distinct(grams[4])
    tokens = np.concatenate([np.empty(0, np.int64), *rows])
    counts = np.sort(np.unique(tokens, return_counts=True)[1])[::-1]
    ranks = np.arange(len(counts)) + 1
    figures["zipf_slope"] = float(np.polyfit(np.log(ranks), np.log(counts), 1)[0]) if len(counts) > 1 else math.nan
    if frequent is not None:
        figures["frequent_share"] = float(np.isin(tokens, frequent).mean())
    return figures


def _share_distinct(groups: list[Ints]) -> float:
    """Return the share of n-grams that are the first of their kind in their group."""
    total = sum(map(len, groups))
    return sum(len(np.unique(grams, axis=0)) for grams in groups) / total if total else math.nan
