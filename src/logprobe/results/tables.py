"""The token, word and text tables, built from scored tokens with array operations."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from logprobe.ragged import Bools, Floats, Ints, changes
from logprobe.results.alignment import Alignment, align
from logprobe.results.summary import Sampling, TokenCosts, exp, sample_intervals, summarise
from logprobe.text.characters import Characters
from logprobe.text.passages import Spans
from logprobe.text.words import word_spans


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
    optional: dict[str, pa.Array] = field(default_factory=dict)  # the columns that were asked for
    # The word-boundary correction, as logs: its denominator if a word begins here, its numerator if one ends here.
    boundary: tuple[Floats, Floats] | None = None


def build_tables(
    characters: Characters, tokens: ScoredTokens, n_unknown: Ints, parts: Spans | None, method: str, sampling: Sampling
) -> tuple[dict[str, pd.DataFrame], dict[str, Any]]:
    """The tables by name, and the summary. With `parts`, a table of that name has their scores."""
    base = characters.base[tokens.text]
    start, end = tokens.start + base, tokens.end + base
    edges = None if parts is None else np.stack([parts.start, parts.end]) + characters.base[parts.text]
    words = align(
        characters, *word_spans(characters, None if edges is None else edges.ravel()), tokens.text, start, end
    )
    word_text = characters.text_at(words.start)
    first_word = np.searchsorted(word_text, np.arange(len(characters.base) + 1))

    token_table = {
        "text_id": tokens.text,
        "token": characters.slices(start, end),
        "token_id": tokens.ids,
        "start": tokens.start,
        "end": tokens.end,
        "word_index": words.span - first_word[tokens.text],
        "straddles": words.straddles | tokens.shared,
        "context_length": tokens.context_length,
        "logprob": nullable(tokens.logprob),
        "surprisal_bits": nullable(bits(tokens.logprob)),
    }
    word_table = {
        "text_id": word_text,
        "word_index": np.arange(len(word_text)) - first_word[word_text],
        "word": characters.slices(words.start, words.end),
        "start": words.start - characters.base[word_text],
        "end": words.end - characters.base[word_text],
    }
    costs = _token_costs(characters, tokens, end, words.span, first_word)
    texts = _text_table(characters, costs, np.diff(first_word), n_unknown, method, sampling)
    tables = {
        "tokens": pa.table(token_table | tokens.optional),
        "words": pa.table(word_table | span_scores(tokens, words)),
        "texts": texts,
    }
    if edges is not None:
        filled = np.flatnonzero(edges[1] > edges[0])
        aligned = align(characters, edges[0, filled], edges[1, filled], tokens.text, start, end)
        tables["parts"] = _with_gaps(pa.table(span_scores(tokens, aligned)), filled, edges.shape[1])
    frames = {name: _frame(table) for name, table in tables.items()}
    return frames, summarise(texts, costs, tokens.optional.get("rank"), sampling)


def _with_gaps(scores: pa.Table, filled: Ints, n: int) -> pa.Table:
    """Spread the rows out to the places `filled` among n. The others are empty parts: no tokens, and null scores."""
    source = np.full(n, -1)
    source[filled] = np.arange(len(filled))
    spread = scores.take(pa.array(source, mask=source < 0))
    columns = {name: spread[name] for name in spread.column_names}
    return pa.table(
        columns | {"n_tokens": spread["n_tokens"].fill_null(0), "straddles": spread["straddles"].fill_null(False)}
    )


def _frame(table: pa.Table) -> pd.DataFrame:
    def series(name: str) -> pd.Series:
        can_be_null = name in ("rank", "context_length")
        column = table[name].to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get if can_be_null else None)
        return column.copy()  # Arrow's own memory is read-only

    return pd.DataFrame({name: series(name) for name in table.column_names}, copy=False)


def span_scores(tokens: ScoredTokens, spans: Alignment) -> dict[str, Any]:
    """The score columns of words or rows. A span with no token, or with an unscored one, is null."""
    n = len(spans.start)
    n_tokens = np.bincount(spans.span, minlength=n)
    logprob = np.where(n_tokens > 0, np.bincount(spans.span, tokens.logprob, n), np.nan)
    touched = np.bincount(spans.span, spans.straddles | tokens.shared, n) > 0
    touched[spans.span[spans.straddles] + 1] = True
    columns = {
        "n_tokens": n_tokens,
        "straddles": touched,
        "logprob": nullable(logprob),
        "surprisal_bits": nullable(bits(logprob)),
    }
    if tokens.boundary is not None:
        denominator, numerator = tokens.boundary
        first = changes(spans.span)
        corrected = logprob.copy()
        corrected[spans.span[first]] += numerator[np.roll(first, -1)] - denominator[first]
        columns |= {"logprob_corrected": nullable(corrected), "surprisal_corrected_bits": nullable(bits(corrected))}
    return columns


def nullable(values: Floats) -> pa.Array:
    return pa.array(values, pa.float64(), mask=np.isnan(values))


def strings(values: list[str]) -> pa.Array:
    return pa.array(values, pa.large_string())


def bits(logprob: Floats) -> Floats:
    return 0.0 - logprob / math.log(2)  # a certain token costs 0, not -0


def _token_costs(characters: Characters, tokens: ScoredTokens, end: Ints, word: Ints, first_word: Ints) -> TokenCosts:
    """Share each text's characters and words out among its tokens, so that an unscored one takes its share with it."""
    first = changes(tokens.text)
    last = np.roll(first, -1)
    base = characters.base[tokens.text]
    stop = np.where(last, base + characters.lengths[tokens.text], np.maximum.accumulate(end))
    begin = np.where(first, base, np.roll(stop, 1))
    words_done = np.where(last, first_word[tokens.text + 1], word + 1)
    words = words_done - np.where(first, first_word[tokens.text], np.roll(words_done, 1))
    scored = ~np.isnan(tokens.logprob)
    return TokenCosts(
        n_tokens=np.bincount(tokens.text, minlength=len(characters.base)),
        text=tokens.text[scored],
        nats=0.0 - tokens.logprob[scored],
        words=words[scored],
        bytes=characters.count_bytes(begin, stop)[scored],
        characters=characters.count_characters(begin, stop)[scored],
    )


def _text_table(
    characters: Characters, costs: TokenCosts, n_words: Ints, n_unknown: Ints, method: str, sampling: Sampling
) -> pa.Table:
    n, ends = len(characters.base), characters.base + characters.lengths
    n_scored = np.bincount(costs.text, minlength=n)
    nats = np.where(n_scored > 0, np.bincount(costs.text, costs.nats, n), np.nan)

    def per(units: Ints) -> Floats:
        total = np.bincount(costs.text, units, n)
        return np.divide(nats, total, out=np.full(n, np.nan), where=(total > 0) & (sampling == "none"))

    columns = {
        "text_id": np.arange(n),
        "text": characters.slices(characters.base, ends),
        "method": pa.repeat(pa.scalar(method, pa.large_string()), n),
        "n_tokens": costs.n_tokens,
        "n_scored": n_scored,
        "n_unknown": n_unknown,
        "n_words": n_words,
        "n_bytes": characters.count_bytes(characters.base, ends),
        "logprob": nullable(0.0 - nats),
        "perplexity": nullable(exp(nats / np.maximum(n_scored, 1))),
        "word_perplexity": nullable(exp(per(costs.words))),
        "bits_per_byte": nullable(per(costs.bytes) / math.log(2)),
    }
    if sampling != "none":
        _, low, high = sample_intervals(costs.text, costs.nats, costs.n_tokens, sampling)
        columns |= {"perplexity_low": nullable(exp(low)), "perplexity_high": nullable(exp(high))}
    return pa.table(columns)
