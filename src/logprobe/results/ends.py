"""End markers as entries of their own. The table of words counts each toward the word before it."""

from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import owners
from logprobe.results.tables import bits

Tables = dict[str, pd.DataFrame]


def with_ends_apart(tables: Tables, settings: dict[str, Any]) -> Tables:
    """Return the tables with a word of no width for the end of each turn or text, if the run scored those.

    Words are numbered anew, and keep their plain scores only.
    """
    tokens = tables["tokens"]
    if not settings.get("eos") or not len(tokens):
        return tables
    words = tables["words"]
    parts = tables.get("turns")
    label = "(end of turn)"
    if parts is None:
        parts = tables["texts"].assign(end=tables["texts"].text.str.len())
        label = "(end of text)"
    ends = parts[["text_id", "end"]].assign(start=parts.end, word=label, straddles=False)
    both = pd.concat([words[ends.columns], ends], ignore_index=True)

    part = owners(parts.n_tokens.to_numpy())
    is_marker = tokens.start.to_numpy() == parts.end.to_numpy()[part]
    word = np.searchsorted(words.text_id, tokens.text_id) + tokens.word_index.to_numpy()
    row = np.where(is_marker, len(words) + part, word)
    is_placed = is_marker | (tokens.word_index.to_numpy() >= 0)
    n_tokens = np.bincount(row[is_placed], minlength=len(both))
    logprob = np.where(n_tokens > 0, np.bincount(row[is_placed], tokens.logprob[is_placed], len(both)), np.nan)

    both = both.assign(logprob=logprob, surprisal_bits=bits(logprob))
    both = both.iloc[np.lexsort((both.end, both.start, both.text_id))]
    both["word_index"] = both.groupby("text_id").cumcount()
    word_index = np.where(is_placed, both.word_index.sort_index().to_numpy()[row], -1)
    return tables | {"words": both.reset_index(drop=True), "tokens": tokens.assign(word_index=word_index)}


def as_shown(tables: Tables, settings: dict[str, Any]) -> Tables:
    """Return the tables for one run's page. Under the word-boundary correction, the marker is the last word's end."""
    return tables if "logprob_corrected" in tables["words"] else with_ends_apart(tables, settings)
