"""The token, word and text tables, built from scored tokens with array operations."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from logprobe.core.arrays import Bools, Floats, Ints, changes, selecting
from logprobe.core.statistics import exp
from logprobe.inputs.characters import Characters
from logprobe.results.alignment import Alignment
from logprobe.results.outline import Columns, Outline, outline_of
from logprobe.results.summary import Sampling, TokenCosts, Totals, sample_intervals


@dataclass(frozen=True)
class ScoredTokens:
    """An entry for each token of the texts, in order. Offsets are within a text, and NaN means unscored."""

    text: Ints
    ids: Ints
    start: Ints
    end: Ints
    shared: Bools  # with the context
    logprob: Floats
    context_length: pa.Array
    optional: Columns = field(default_factory=dict)  # the columns that were asked for
    # The word-boundary correction, as logs: its denominator if a word begins here, its numerator if one ends here.
    boundary: tuple[Floats, Floats] | None = None


def build_tables(*arguments: Any) -> tuple[dict[str, pd.DataFrame], dict[str, Any]]:
    tables, totals = tabulate(*arguments)
    return tables, totals.summary()


def tabulate(
    outline: Outline, tokens: ScoredTokens, n_unknown: Ints, method: str, sampling: Sampling
) -> tuple[dict[str, pd.DataFrame], Totals]:
    """Return the tables by name, and the totals. If the outline has parts, a table of that name has their scores."""
    if tokens.boundary is not None:
        tokens = replace(tokens, boundary=_where_marked(outline, *tokens.boundary))
    token_table = {
        "text_id": tokens.text,
        "token": outline.tokens["token"],
        "token_id": tokens.ids,
        "start": tokens.start,
        "end": tokens.end,
        "word_index": outline.tokens["word_index"],
        "straddles": outline.in_words.straddles | tokens.shared,
        "context_length": tokens.context_length,
        "logprob": tokens.logprob,
        "surprisal_bits": bits(tokens.logprob),
    }
    scored = selecting(~np.isnan(tokens.logprob))
    shares = {name: values[scored] for name, values in outline.shares.items()}
    costs = TokenCosts(tokens.text[scored], 0.0 - tokens.logprob[scored], **shares)
    tables = {
        "tokens": token_table | tokens.optional,
        "words": outline.words | span_scores(tokens, outline.in_words),
        "texts": text_table(outline.texts, costs, n_unknown, method, sampling),
    }
    if tokens.boundary is not None:
        tables["texts"] |= _corrected_texts(tables["texts"]["logprob"], tokens.text, *tokens.boundary)
    if outline.in_parts is not None:
        tables["parts"] = _with_gaps(span_scores(tokens, outline.in_parts), outline.is_filled)
    frames = {name: as_frame(table) for name, table in tables.items()}
    return frames, Totals.of(tables["texts"], costs, sampling, tokens.optional.get("rank"))


def empty_tables() -> dict[str, pd.DataFrame]:
    """Return the tables of tokens, words and texts, with their columns and no rows."""
    none = np.empty(0, np.int64)
    tokens = ScoredTokens(none, none, none, none, none > 0, np.empty(0), pa.array(none))
    return tabulate(outline_of(Characters([]), none, none, none, None), tokens, none, "", "none")[0]


def _where_marked(outline: Outline, denominator: Floats, numerator: Floats) -> tuple[Floats, Floats]:
    """The correction's factors, which are 1 at the end of a word of a script without spaces."""
    word = outline.in_words.span
    unmarked = np.append(outline.unmarked_ends(), False)[word]
    ends_word = np.roll(changes(word), -1)
    is_plain = unmarked & ends_word
    follows = np.roll(is_plain, 1) & (outline.tokens["word_index"] > 0)
    return np.where(follows, 0.0, denominator), np.where(is_plain, 0.0, numerator)


def _corrected_texts(logprob: Floats, text: Ints, denominator: Floats, numerator: Floats) -> Columns:
    """The factors between a text's words cancel. If its first token is unscored, the rest are corrected at the end."""
    first = changes(text)
    corrected = logprob.copy()
    corrected[text[first]] += numerator[np.roll(first, -1)] - np.nan_to_num(denominator[first])
    return {"logprob_corrected": corrected, "surprisal_corrected_bits": bits(corrected)}


def _with_gaps(scores: Columns, filled: Bools) -> Columns:
    """Spread the rows out to the places that are `filled`. The others are empty parts: no tokens, and null scores."""
    spread = {}
    for name, own in scores.items():
        empty = np.nan if own.dtype == float else 0
        spread[name] = np.full(len(filled), empty, own.dtype)
        spread[name][filled] = own
    return spread


def as_frame(columns: Columns) -> pd.DataFrame:
    def series(name: str, values: Any) -> Any:
        if not isinstance(values, pa.Array):
            return values
        nullable = {pa.int64(): pd.Int64Dtype()}.get if name in ("rank", "context_length") else None
        return values.to_pandas(types_mapper=nullable).copy()  # Arrow's own memory is read-only

    return pd.DataFrame({name: series(name, values) for name, values in columns.items()}, copy=False)


def span_scores(tokens: ScoredTokens, spans: Alignment) -> Columns:
    """The score columns of words or rows. A span with no token, or with an unscored one, is null."""
    n = len(spans.start)
    placed = selecting(spans.span >= 0)
    span = spans.span[placed]
    straddles = spans.straddles[placed]
    n_tokens = np.bincount(span, minlength=n)
    logprob = np.where(n_tokens > 0, np.bincount(span, tokens.logprob[placed], n), np.nan)
    touched = np.bincount(span, straddles | tokens.shared[placed], n) > 0
    touched[span[straddles] + 1] = True
    columns = {
        "n_tokens": n_tokens,
        "straddles": touched,
        "logprob": logprob,
        "surprisal_bits": bits(logprob),
    }
    if tokens.boundary is not None:
        denominator, numerator = (factor[placed] for factor in tokens.boundary)
        first = changes(span)
        corrected = logprob.copy()
        corrected[span[first]] += numerator[np.roll(first, -1)] - denominator[first]
        columns |= {"logprob_corrected": corrected, "surprisal_corrected_bits": bits(corrected)}
    if "entropy_bits" in tokens.optional:  # before any of the span is seen
        first = changes(span)
        columns["entropy_bits"] = np.full(n, np.nan)
        columns["entropy_bits"][span[first]] = tokens.optional["entropy_bits"][placed][first]
    return columns


def strings(values: list[str]) -> pa.Array:
    return pa.array(values, pa.large_string())


def bits(logprob: Floats) -> Floats:
    return 0.0 - logprob / math.log(2)  # a certain token costs 0, not -0


def text_table(texts: Columns, costs: TokenCosts, n_unknown: Ints, method: str, sampling: Sampling) -> Columns:
    n = len(texts["n_tokens"])
    n_scored = np.bincount(costs.text, costs.tokens, n).astype(np.int64)
    nats = np.where(n_scored > 0, np.bincount(costs.text, costs.nats, n), np.nan)

    def per(units: Ints) -> Floats:
        total = np.bincount(costs.text, units, n)
        return np.divide(nats, total, out=np.full(n, np.nan), where=(total > 0) & (sampling == "none"))

    columns = {
        "text_id": np.arange(n),
        "text": texts["text"],
        "method": pa.repeat(pa.scalar(method, pa.large_string()), n),
        "n_tokens": texts["n_tokens"],
        "n_scored": n_scored,
        "n_unknown": n_unknown,
        "n_words": texts["n_words"],
        "n_bytes": texts["n_bytes"],
        "logprob": 0.0 - nats,
        "perplexity": exp(nats / np.maximum(n_scored, 1)),
        "word_perplexity": exp(per(costs.words)),
        "bits_per_byte": per(costs.bytes) / math.log(2),
    }
    if sampling != "none":
        _, low, high = sample_intervals(costs.text, costs.nats, texts["n_tokens"], sampling)
        columns |= {"perplexity_low": exp(low), "perplexity_high": exp(high)}
    return columns
