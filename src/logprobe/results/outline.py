"""All of the tables that needs no score, so that it can be made while the model runs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from logprobe.core.arrays import Bools, Ints, bounds_of
from logprobe.inputs.characters import Characters
from logprobe.inputs.documents import RegionSpans
from logprobe.inputs.words import in_unspaced_runs, word_spans
from logprobe.results.alignment import Alignment, align

Columns = dict[str, Any]  # NumPy's arrays, in which NaN is null, or Arrow's


@dataclass(frozen=True)
class Outline:
    tokens: Columns
    words: Columns
    texts: Columns
    in_words: Alignment
    in_parts: Alignment | None  # among the user's rows or regions that are not empty
    is_filled: Any  # for each of those rows or regions
    shares: dict[str, Ints]  # of its text's words, bytes and characters, for each token
    characters: Characters

    def unmarked_ends(self) -> Bools:
        """For each word, whether it ends where its script sets no space, so that no token would show its end."""
        words = self.in_words
        touches_next = words.end == np.roll(words.start, -1)
        is_first = self.words["word_index"] == 0
        # A text's end counts as the boundary before its last word does.
        closes_run = np.roll(is_first, -1) & (np.roll(touches_next, 1) | is_first)
        return in_unspaced_runs(self.characters, words.start) & (touches_next | closes_run)


def outline_of(characters: Characters, text: Ints, start: Ints, end: Ints, parts: RegionSpans | None) -> Outline:
    """From each token's text, and its offsets there."""
    base = characters.base
    stops = characters.base + characters.lengths
    first = start + base[text]
    last = end + base[text]
    in_parts = is_filled = None
    if parts is not None:
        edges = _edges(characters, parts)
        is_filled = edges[1] > edges[0]
        in_parts = align(characters, edges[0, is_filled], edges[1, is_filled], text, first, last)
    words = words_of(characters, text, start, end, parts)
    first_word = np.searchsorted(words.start, np.append(base, len(characters.codes)))
    n_words = np.diff(first_word)
    word_text = np.repeat(np.arange(len(base)), n_words)
    n_tokens = np.bincount(text, minlength=len(base))
    span = _stretches(n_tokens, np.maximum.accumulate(last), base, stops)
    next_word = np.maximum(words.span + 1, first_word[text])
    words_before, words_done = _stretches(n_tokens, next_word, first_word[:-1], first_word[1:])
    return Outline(
        tokens={"token": characters.slices(first, last), "word_index": np.maximum(words.span - first_word[text], -1)},
        words={
            "text_id": word_text,
            "word_index": np.arange(len(word_text)) - first_word[word_text],
            "word": characters.slices(words.start, words.end),
            "start": words.start - base[word_text],
            "end": words.end - base[word_text],
        },
        texts={
            "text": characters.slices(base, stops),
            "n_tokens": n_tokens,
            "n_words": n_words,
            "n_bytes": characters.count_bytes(base, stops),
        },
        in_words=words,
        in_parts=in_parts,
        is_filled=is_filled,
        shares={
            "words": words_done - words_before,
            "bytes": characters.count_bytes(*span),
            "characters": characters.count_characters(*span),
        },
        characters=characters,
    )


def words_of(characters: Characters, text: Ints, start: Ints, end: Ints, parts: RegionSpans | None) -> Alignment:
    """The rows of the table of words, and the tokens in each."""
    cuts = None if parts is None else _edges(characters, parts).ravel()
    base = characters.base[text]
    return align(characters, *word_spans(characters, cuts), text, start + base, end + base)


def _edges(characters: Characters, parts: RegionSpans) -> Ints:
    return np.stack([parts.start, parts.end]) + characters.base[parts.text]


def _stretches(n_tokens: Ints, stop: Ints, text_start: Ints, text_stop: Ints) -> tuple[Ints, Ints]:
    """Share each text out among its tokens, so that an unscored one takes its share with it."""
    bounds = bounds_of(n_tokens)
    filled = np.flatnonzero(n_tokens)
    stop[bounds[filled + 1] - 1] = text_stop[filled]
    begin = np.roll(stop, 1)
    begin[bounds[filled]] = text_start[filled]
    return begin, stop
