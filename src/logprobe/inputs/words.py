"""Where words lie: between spaces, or by ICU's dictionaries in scripts that are written without them."""

import string

import numpy as np
import regex
from icu4py.breakers import WordBreaker

from logprobe.core.arrays import Bools, Ints, bounds_of
from logprobe.inputs.characters import Characters

# The scripts, then the punctuation, length marks and full-width forms that are written with them.
UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
    r"\u3001-\u303f\u3099-\u309c\u30fb\u30fc\uff01-\uff9f]"
)
SENTENCE_END = regex.compile(r"[.!?。！？][\"'”’)]*\Z")


def word_spans(characters: Characters, cuts: Ints | None = None) -> tuple[Ints, Ints]:
    """The start and end of every word, as places in `characters.string`.

    `cuts` are the edges of the user's own rows or regions, which take the place of the dictionaries.
    """
    solid = ~characters.is_space
    opens = solid & np.roll(characters.is_space, 1)
    closes = solid & np.roll(characters.is_space, -1)
    if cuts is None:
        cuts = _dictionary_cuts(characters, np.flatnonzero(opens), np.flatnonzero(closes) + 1)
    cuts = cuts[solid[cuts] & solid[cuts - 1]]
    opens[cuts] = closes[cuts - 1] = True
    return np.flatnonzero(opens), np.flatnonzero(closes) + 1


def in_unspaced_runs(characters: Characters, places: Ints) -> Bools:
    """Whether the run between spaces in which each place lies has a character of a script that sets none."""
    run = np.cumsum(characters.is_space)
    return np.isin(run[places], run[_unspaced_places(characters)])


def _unspaced_places(characters: Characters) -> Ints:
    places = np.flatnonzero(characters.codes >= 0x0E00)  # Thai is the first such script
    unspaced = [code for code in np.unique(characters.codes[places]).tolist() if UNSPACED.match(chr(code))]
    return places[np.isin(characters.codes[places], unspaced)]


def _dictionary_cuts(characters: Characters, starts: Ints, ends: Ints) -> Ints:
    """ICU's word boundaries beside a character of an unspaced script. "e-mail" stays whole among Chinese."""
    string = characters.string
    cuts = []
    for run in np.unique(np.searchsorted(starts, _unspaced_places(characters), "right") - 1):
        at = int(starts[run])
        end = int(ends[run])
        # Lengths are taken from the segments, because ICU's own offsets count UTF-16 units.
        for segment in list(WordBreaker(string[at:end], "und"))[:-1]:
            at += len(segment)
            if UNSPACED.search(string, at - 1, at + 1):
                cuts.append(at)
    return np.array(cuts, np.int64)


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
