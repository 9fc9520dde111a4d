"""Where words lie: between spaces, or by ICU's dictionaries in scripts that are written without them."""

import string
from dataclasses import dataclass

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
_CHINESE_OR_JAPANESE = r"[\p{Han}\p{Hiragana}\p{Katakana}ー]"
_SPACE_BETWEEN_WORDS = regex.compile(rf"{_CHINESE_OR_JAPANESE}\s+{_CHINESE_OR_JAPANESE}")
_SPACE_IN_SCRIPT = regex.compile(rf"(?=\w){UNSPACED.pattern}\s+(?=\w){UNSPACED.pattern}")


@dataclass(frozen=True)
class RegionSpans:
    """Where the user's rows or regions lie in their texts. An empty one has no width."""

    text: Ints
    start: Ints
    end: Ints

    def edges(self, characters: Characters) -> Ints:
        """Return the starts and the ends [2, regions], as places in `characters.string`."""
        return np.stack([self.start, self.end]) + characters.base[self.text]


def word_spans(characters: Characters, cuts: Ints | None = None) -> tuple[Ints, Ints]:
    """Return the start and end of every word, as places in `characters.string`.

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
    """Tell for each place whether its run between spaces has a character of a script that sets none."""
    run = np.cumsum(characters.is_space)
    return np.isin(run[places], run[_unspaced_places(characters)])


def _unspaced_places(characters: Characters) -> Ints:
    places = np.flatnonzero(characters.codes >= 0x0E00)  # Thai is the first such script
    unspaced = [code for code in np.unique(characters.codes[places]).tolist() if UNSPACED.match(chr(code))]
    return places[np.isin(characters.codes[places], unspaced)]


def _dictionary_cuts(characters: Characters, starts: Ints, ends: Ints) -> Ints:
    """Return ICU's word boundaries beside a character of an unspaced script. "e-mail" stays whole among Chinese."""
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


# The words that the position of a critical word counts


def is_spaced_by_hand(text: str) -> bool:
    """Tell whether spaces were put between the words of a script that has none. Thai has some, at clauses."""
    if text.isascii() or not _SPACE_IN_SCRIPT.search(text):
        return False
    if _SPACE_BETWEEN_WORDS.search(text):
        return True
    n_in_dictionary = len(word_spans(Characters([text]))[0])
    return len(text.split()) > n_in_dictionary / 2


def counted_words(texts: list[str]) -> tuple[Ints, Ints, Ints]:
    """Return each word's text, and its start and end there. In a text that the user has spaced, those spaces count."""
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


# Which word, or which of the user's rows, each token belongs to


@dataclass(frozen=True)
class Alignment:
    """Spans that divide the texts, such as words, and the tokens in them. All places are in `Characters.string`."""

    start: Ints
    end: Ints
    span: Ints  # of each token, or -1 in a text that has none, such as an empty reply
    straddles: Bools  # the token reaches into a second span


def align(characters: Characters, start: Ints, end: Ints, text: Ints, token_start: Ints, token_end: Ints) -> Alignment:
    """Assign each token to the span that holds its first non-space character, and a blank one to the next or last.

    A token of no width between spans, such as the end of a turn, closes the span before it. The spans ascend,
    and hold every character that is not whitespace.
    """
    last_of_text = np.searchsorted(start, characters.base + characters.lengths) - 1
    span = np.minimum(np.searchsorted(end, token_start, "right"), last_of_text[text])
    closing = np.flatnonzero(token_start == token_end)
    begun = np.searchsorted(start, token_start[closing], "right") - 1
    first_of_text = np.searchsorted(start, characters.base)
    span[closing] = np.maximum(begun, first_of_text[text[closing]])
    span[(last_of_text < first_of_text)[text]] = -1
    next_start = np.append(start, len(characters.codes))[span + 1]
    return Alignment(start, end, span, straddles=(next_start < token_end) & (span >= 0))


def words_of(characters: Characters, text: Ints, start: Ints, end: Ints, parts: RegionSpans | None) -> Alignment:
    """Return the rows of the table of words, for tokens that are given by their text and their offsets there."""
    cuts = None if parts is None else parts.edges(characters).ravel()
    base = characters.base[text]
    return align(characters, *word_spans(characters, cuts), text, start + base, end + base)
