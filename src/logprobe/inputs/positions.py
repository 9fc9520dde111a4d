"""The words that the position of a critical word counts."""

import string

import numpy as np
import regex

from logprobe.core.arrays import Ints, bounds_of
from logprobe.inputs.characters import Characters
from logprobe.inputs.words import UNSPACED, word_spans

_CHINESE_OR_JAPANESE = r"[\p{Han}\p{Hiragana}\p{Katakana}ー]"
_SPACE_BETWEEN_WORDS = regex.compile(rf"{_CHINESE_OR_JAPANESE}\s+{_CHINESE_OR_JAPANESE}")
_SPACE_IN_SCRIPT = regex.compile(rf"(?=\w){UNSPACED.pattern}\s+(?=\w){UNSPACED.pattern}")


def is_spaced_by_hand(text: str) -> bool:
    """Whether spaces were put between the words of a script that has none. Thai has its own, between clauses."""
    if text.isascii() or not _SPACE_IN_SCRIPT.search(text):
        return False
    if _SPACE_BETWEEN_WORDS.search(text):
        return True
    n_in_dictionary = len(word_spans(Characters([text]))[0])
    return len(text.split()) > n_in_dictionary / 2


def counted_words(texts: list[str]) -> tuple[Ints, Ints, Ints]:
    """Each word's text, and its start and end there. Where the user has spaced a text, the words are the user's."""
    characters = Characters(texts)
    start, _ = word_spans(characters)
    by_hand = np.fromiter(map(is_spaced_by_hand, texts), bool, len(texts))
    start, end = word_spans(characters, start[~by_hand[characters.text_at(start)]])
    text = characters.text_at(start)
    return text, start - characters.base[text], end - characters.base[text]


def bare_words(texts: list[str]) -> list[list[str]]:
    """Return the words that positions count in each text, without case and punctuation."""
    text, start, end = counted_words(texts)
    spans = zip(text.tolist(), start.tolist(), end.tolist(), strict=True)
    words = [texts[number][first:last].strip(string.punctuation).casefold() for number, first, last in spans]
    bounds = bounds_of(np.bincount(text, minlength=len(texts))).tolist()
    return [words[bounds[number] : bounds[number + 1]] for number in range(len(texts))]
