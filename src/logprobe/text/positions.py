"""The words that the position of a critical word counts."""

import string

import numpy as np
import regex

from logprobe.files.record import and_more
from logprobe.files.table import Table
from logprobe.ragged import Floats, Ints, bounds_of
from logprobe.text.characters import Characters
from logprobe.text.roles import Roles
from logprobe.text.words import UNSPACED, word_spans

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


def misplaced_positions(table: Table, roles: Roles, texts: list[str], positions: Floats) -> list[str]:
    """One position may suit several columns whose critical words differ, but not if one text has a word more."""
    n_columns = len(roles.column)
    if len(roles.position) == n_columns:
        return []
    words = _words_of(texts)
    found = []
    for first in range(0, len(texts), n_columns):
        own = [each for each in words[first : first + n_columns] if each]
        if own and 1 <= positions[first] <= min(map(len, own)):
            place = int(positions[first]) - 1
            if any(_is_shifted(own[0], other, place) for other in own[1:]):
                found.append((first // n_columns, [each[place] for each in own]))
    if not found:
        return []
    row, critical = found[0]
    more = and_more(len(found))
    return [
        f"{table.place(row)}{more}: {roles.position[0]!r} points at different critical words in the text columns "
        f"({', '.join(map(repr, critical))}). If they should be the same, give position= once for each text column."
    ]


def _words_of(texts: list[str]) -> list[list[str]]:
    text, start, end = counted_words(texts)
    spans = zip(text.tolist(), start.tolist(), end.tolist(), strict=True)
    words = [texts[number][first:last].strip(string.punctuation).casefold() for number, first, last in spans]
    bounds = bounds_of(np.bincount(text, minlength=len(texts))).tolist()
    return [words[bounds[number] : bounds[number + 1]] for number in range(len(texts))]


def _is_shifted(one: list[str], other: list[str], place: int) -> bool:
    if one[place] == other[place]:
        return False
    moved = one[place] in other[place + 1 :] or other[place] in one[place + 1 :]
    return len(one) != len(other) or moved
