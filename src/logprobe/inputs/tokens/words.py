"""The words that a masked model hides: the tokenizer's, cut wherever the table of words cuts."""

import re
from dataclasses import replace

import numpy as np

from logprobe.core.arrays import changes, ranges
from logprobe.inputs.characters import Characters
from logprobe.inputs.tokens.encoding import Encoded
from logprobe.inputs.words import RegionSpans, words_of

_LONGEST_WORD = 48  # characters. The longest in English dictionaries has 45.
_SEQUENCE = re.compile("(?i:[ACGTUN]{12,})|[A-Z]{25,}")  # of nucleotides, or of amino acids
_SHORTEST_SEQUENCE = 12


def assign_words_to_mask(encoded: Encoded, characters: Characters, parts: RegionSpans | None) -> tuple[Encoded, int]:
    """Also says how many runs were no words, so that each of their tokens is one."""
    own = np.flatnonzero(encoded.own)
    text = encoded.text[own]
    in_table = np.full(len(encoded.ids), -1)
    in_table[own] = words_of(characters, text, encoded.start[own], encoded.end[own], parts).span
    opens = changes(encoded.word, in_table)

    first = np.flatnonzero(opens)
    n_tokens = np.diff(first, append=len(opens))
    base = characters.base[encoded.text[first]]
    start = base + encoded.start[first]
    end = base + encoded.end[first + n_tokens - 1]
    is_run = np.zeros(len(first), bool)
    for word in np.flatnonzero((n_tokens > 1) & (end - start >= _SHORTEST_SEQUENCE)):
        is_run[word] = _is_no_word(characters.string[start[word] : end[word]].strip())
    opens[ranges(first[is_run], n_tokens[is_run])] = True
    return replace(encoded, word=np.cumsum(opens)), int(is_run.sum())


def _is_no_word(string: str) -> bool:
    return len(string) > _LONGEST_WORD or _SEQUENCE.search(string) is not None
