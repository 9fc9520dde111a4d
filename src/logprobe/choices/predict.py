"""`logprobe.predict`: what comes next, or what fills a blank."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from logprobe.backends.loading import ModelLike, as_backend
from logprobe.backends.protocol import Report, Wanted
from logprobe.checks import check_unicode, whole_number
from logprobe.display.progress import progress_bar
from logprobe.errors import LogprobeError, warn
from logprobe.ragged import changes
from logprobe.scores.rows import beside_rows
from logprobe.scoring.objectives import Objective, objective_for, sees_ahead
from logprobe.scoring.options import Options
from logprobe.scoring.readings import check_ids, score_tokens
from logprobe.text.characters import Characters
from logprobe.text.joining import separator
from logprobe.text.passages import Passages, as_strings, passages_of
from logprobe.tokens.encoding import Encoded, count_unknown, encode, encode_gaps, without_frame
from logprobe.tokens.passages import as_prompts, typed_markers

_BLANK = re.compile("_{3,}")

Prompt = tuple[str, str | None]  # what is before the blank, and what is after it, or None if there is no blank


def predict(
    model: ModelLike,
    text: str | Iterable[str | None],
    *,
    k: int = 10,
    candidates: str | Iterable[str] | None = None,
    context: str | Iterable[str | None] | None = None,
    joiner: str | None = None,
    window: int | None = None,
    markers: bool = False,
    bos: bool | None = None,
    temperature: float = 1.0,
    word_boundary: bool = False,
    progress: bool | None = None,
) -> pd.DataFrame:
    """The likeliest next tokens after each text or, for a masked model, the likeliest fillers of its "___".

    Args:
        text: A string, strings, or what `logprobe.read` returns, whose columns then follow along. A
            conversation goes on in its last message if that is the assistant's, and else in a new turn.
        k: How many tokens to list.
        candidates: Your own words or phrases to weigh instead, of any number of tokens. They keep their order.
        word_boundary: Causal models: count the chance that the word ends there too (Pimentel & Meister 2024).

    Returns:
        Rows of `text_id`, `rank`, `token`, `logprob` and `probability`, with `token_id` for the model's own choices,
        or `n_tokens` for candidates. An empty text among others gets a row of nulls. The other options are those of
        `logprobe.score`.
    """
    options = Options.among(locals())
    passages = passages_of(text, context, joiner)
    backend = as_backend(model)
    if passages.ids is not None:
        raise LogprobeError("predict takes strings or conversations. Decode the ids, and give markers=True.")
    if passages.conversations is None:
        objective = objective_for(backend, options)
        prompts = _prompts(objective, passages)
    else:
        if sees_ahead(backend):
            raise LogprobeError(f"A conversation needs a causal chat model, and {backend.name} is masked. Use one.")
        objective = objective_for(backend, replace(options, bos=False, markers=True))  # as the template has written
        prompts = _chat_prompts(objective, passages)
    with progress_bar("Predicting", progress) as report:
        if candidates is not None:
            found = _weigh(objective, list(prompts.values()), as_strings(candidates, "candidates"), report)
        elif word_boundary:
            raise LogprobeError("word_boundary corrects the probability of whole words. Give candidates with it.")
        else:
            found = _likeliest(objective, list(prompts.values()), k, report)
    found["text_id"] = np.array(list(prompts), np.int64)[found.text_id]
    found["probability"] = np.exp(found.logprob)
    if empty := sorted(set(range(passages.n_texts)) - prompts.keys()):
        found = found.astype({name: "Int64" for name in ("rank", "token_id", "n_tokens") if name in found})
        found = pd.concat([found, pd.DataFrame({"text_id": empty})]).sort_values("text_id", kind="stable")
        found = found.reset_index(drop=True)
    if passages.source is not None and passages.source.has_own_rows:
        return beside_rows(passages.source, found)
    return found


def _prompts(objective: Objective, passages: Passages) -> dict[int, Prompt]:
    leads = passages.leads or [""] * len(passages.texts)
    prompts = {
        i: _prompt(objective, i, lead, each)
        for i, (lead, each) in enumerate(zip(leads, passages.texts, strict=True))
        if each.strip() or len(leads) == 1 or (lead and not objective.sees_ahead)
    }
    if not objective.options.markers:
        for note in typed_markers(objective.backend.vocabulary, passages):
            warn(note)
        if any(after is None and before.endswith("\n") for before, after in prompts.values()):
            warn("A text ends with a line break, so this is what follows one. To continue the line, remove it.")
    return prompts


def _chat_prompts(objective: Objective, passages: Passages) -> dict[int, Prompt]:
    """A new turn begins as a blank is filled, with no space put before it."""
    rendered, notes = as_prompts(objective.backend.vocabulary, passages, objective.backend.name)
    for note in notes:
        warn(note)
    return {
        i: (text, None if each.messages[-1]["role"] == "assistant" else "")
        for i, (text, each) in enumerate(zip(rendered.texts, passages.conversations or [], strict=True))
        if text
    }


def _prompt(objective: Objective, number: int, lead: str, text: str) -> Prompt:
    """A causal model sees nothing after its blank."""
    before, *after = _BLANK.split(text)
    name = objective.backend.name
    if objective.sees_ahead:
        if len(after) != 1:
            raise LogprobeError(f"{name} fills one blank, and text {number} has {len(after)}. Mark one with ___.")
        return lead + before, after[0]
    if len(after) > 1 or any(map(str.isalnum, "".join(after))):
        raise LogprobeError(
            f"{name} is causal, and can't see what follows the blank in text {number}. "
            "End the text at the blank, or use a masked model such as google-bert/bert-base-cased."
        )
    return lead + before, "" if after else None


def _lead_to(word: str, before: str, after: str | None) -> str:
    """What precedes a candidate. One that brings its own space, or takes none, replaces the space before the gap."""
    if not separator("a", word, None):
        return before.rstrip(" ")
    if after is None:
        return before + separator(before, word, None)
    return before


def _unframed(objective: Objective, encoded: Encoded) -> Encoded:
    return without_frame(encoded, *objective.added) if objective.options.markers else encoded


def _likeliest(objective: Objective, prompts: list[Prompt], k: int, report: Report) -> pd.DataFrame:
    backend = objective.backend
    k = whole_number("k", k, 1, backend.n_logits)
    backend.require("k", "top")
    if any(after is None and before.endswith(" ") for before, after in prompts):
        warn("A text ends with a space. Most tokens bring their own, so the likely words are ruled out: remove it.")
    befores = [before if after is None else before.rstrip(" ") for before, after in prompts]
    afters = [after or "" for _, after in prompts]
    encoded = encode_gaps(backend.vocabulary, befores, afters, objective.options.markers)
    encoded = _unframed(objective, encoded)
    check_ids(backend, encoded)
    plan = objective.plan(encoded, befores, encoded.own)
    if len(plan.reads.token) < len(prompts):
        raise LogprobeError("Without a start token there is nothing to predict from. Give a text.")
    readings = backend.read(plan, Wanted(objective.options.temperature, top_k=k), report)
    ids = readings["top_ids"].ravel()
    return pd.DataFrame(
        {
            "text_id": np.repeat(np.arange(len(prompts)), k),
            "rank": np.tile(np.arange(1, k + 1), len(prompts)),
            "token": backend.vocabulary.labels(ids),
            "token_id": ids,
            "logprob": readings["top_logprobs"].ravel(),
        }
    )


def _weigh(objective: Objective, prompts: list[Prompt], candidates: list[str], report: Report) -> pd.DataFrame:
    """A candidate's tokens are scored left to right. A masked model sees all but its later tokens."""
    if not candidates or not all(map(str.strip, candidates)):
        raise LogprobeError("A candidate is empty. Give words or phrases.")
    check_unicode(candidates, "Candidate {}")
    backend = objective.backend
    words = candidates * len(prompts)
    each = [prompt for prompt in prompts for _ in candidates]
    leads = [_lead_to(word, *prompt) for prompt, word in zip(each, words, strict=True)]
    texts = [word + (after or "") for (_, after), word in zip(each, words, strict=True)]
    encoded = _unframed(objective, encode(backend.vocabulary, texts, leads, objective.options.markers))
    lengths = np.fromiter(map(len, words), np.int64, len(words))[encoded.text]
    own = encoded.own & (encoded.start < lengths)
    as_one_word = np.cumsum(changes(encoded.text, own.astype(np.int64)), dtype=np.int64)
    encoded = replace(encoded, own=own, end=np.minimum(encoded.end, lengths), word=as_one_word)
    tokens = score_tokens(objective, encoded, words, report)

    n_tokens = np.bincount(tokens.text, minlength=len(words))
    logprob = np.bincount(tokens.text, tokens.logprob, len(words)).astype(float)
    if tokens.boundary is not None:
        denominator, numerator = tokens.boundary
        first = changes(tokens.text)
        logprob[tokens.text[first]] += numerator[np.roll(first, -1)] - denominator[first]
    unknown = count_unknown(encoded, backend.vocabulary, Characters(words)) > 0
    if unknown.any():
        warn(f"The tokenizer of {backend.name} can't spell {words[unknown.argmax()]!r}, so it gets no probability.")
    found = pd.DataFrame(
        {
            "text_id": np.repeat(np.arange(len(prompts)), len(candidates)),
            "token": words,
            "n_tokens": n_tokens,
            "logprob": np.where(unknown, np.nan, logprob),
        }
    )
    rank = found.groupby("text_id").logprob.rank(method="min", ascending=False)
    found.insert(1, "rank", rank.astype("Int64"))
    return found
