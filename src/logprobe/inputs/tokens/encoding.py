"""Texts, each after its context, as one stream of tokens that know their place in the user's text."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logprobe.core.arrays import Bools, Ints, bounds_of, changes, owners, ranges
from logprobe.core.errors import LogprobeWarning
from logprobe.inputs.characters import Characters
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.inputs.words import RegionSpans, words_of
from logprobe.io.media import Media

_LONGEST_WORD = 48  # characters. The longest in English dictionaries has 45.
_SEQUENCE = re.compile("(?i:[ACGTUN]{12,})|[A-Z]{25,}")  # of nucleotides, or of amino acids
_SHORTEST_SEQUENCE = 12


@dataclass(frozen=True)
class MediaPrompt:
    """Images or recordings, and all that the model reads before the last of them has ended. Texts share one."""

    media: tuple[Media, ...] = ()
    text: str = ""  # for the processor, with a placeholder for each medium
    n_tokens: int = 0  # once the processor has expanded those
    ids: tuple[int, ...] = ()  # the tokens themselves, if there is no medium


@dataclass(frozen=True)
class SourceTokens:
    """The distinct sources. Text t follows the source s = `of_text[t]`, which is `ids[bounds[s]:bounds[s + 1]]`."""

    ids: Ints
    bounds: Ints
    of_text: Ints


@dataclass(frozen=True)
class Encoded:
    """The tokens of text t and its context are `bounds[t]:bounds[t + 1]` in the arrays that have one entry a token."""

    bounds: Ints
    ids: Ints
    own: Bools  # the token belongs to the text, not to its context
    start: Ints  # offsets into the text, clipped to it
    end: Ints
    shared: Bools  # it also holds characters of the context, other than whitespace
    word: Ints  # the tokenizer's word, numbered through all texts
    breaks: Ints | None = None  # where a new sequence begins inside a text, as a conversation's later turn may
    sources: SourceTokens | None = None  # of each text, if the model takes its context apart
    prompts: list[MediaPrompt] | None = None  # of each sequence, if there are images or recordings

    @property
    def sequences(self) -> Ints:
        """The bounds of what the model reads without a break."""
        return self.bounds if self.breaks is None else np.sort(np.concatenate([self.bounds, self.breaks]))

    @cached_property
    def text(self) -> Ints:
        return owners(np.diff(self.bounds))


@dataclass(frozen=True)
class Turns:
    """The scored turns of all conversations, in order. Each field has an entry for each turn."""

    text: Ints
    message: Ints  # its place in the conversation
    start: Ints  # in the text
    end: Ints
    n_tokens: Ints
    context: list[str]  # what the template wrote since the turn before


@dataclass(frozen=True)
class Tokenized:
    """Documents as one model's tokens. `texts` spells out conversations and ids."""

    texts: list[str]
    characters: Characters
    encoded: Encoded
    notes: list[LogprobeWarning]
    turns: Turns | None = None
    bos: bool | None = None  # whether a chat template began with the start tokens, which are then left to the engine


def encode(vocabulary: Vocabulary, texts: list[str], leads: list[str] | None, markers: bool = False) -> Encoded:
    """Tokenize each lead (a context and its separator) and text as one string. A blank text gets no tokens."""
    strings = ["" if text.isspace() else text for text in texts]
    if leads:
        strings = [text and lead + text for lead, text in zip(leads, strings, strict=True)]
    joined = Characters(strings)
    pieces = vocabulary.tokenize(strings, markers)
    base = np.repeat(joined.base, pieces.counts)
    start = pieces.start + base
    end = pieces.end + base
    own = np.ones(len(base), bool)
    shared = np.zeros(len(base), bool)
    origin = base
    if leads:
        lead_lengths = np.fromiter(map(len, leads), np.int64, len(leads))
        origin = base + np.repeat(lead_lengths, pieces.counts)
        # The space at a join belongs to the word after it, on whichever side it was typed, even as a token by itself.
        lone_space = (end == origin) & (end - start == 1) & (joined.codes[start] == 32) & ~joined.is_space[origin]
        own = (end > origin) | (start >= origin) | lone_space
        shared = joined.count_solid(np.minimum(start, origin), origin) > 0
    opens_word = changes(pieces.word, base)
    if not vocabulary.splits_at_spaces:
        opens_word |= joined.is_space[start] | joined.is_space[start - 1]
    return Encoded(
        bounds=bounds_of(pieces.counts),
        ids=pieces.ids,
        own=own,
        start=np.maximum(start - origin, 0),
        end=np.maximum(_include_combining_marks(joined, start, end) - origin, 0),
        shared=shared,
        word=np.cumsum(opens_word),
    )


def encode_gaps(vocabulary: Vocabulary, befores: list[str], afters: list[str], markers: bool = False) -> Encoded:
    """Tokenize each pair of strings around one stand-in token, which alone is marked as the text's own."""
    leading = vocabulary.tokenize(befores, markers)
    trailing = {after: _tokenize_after_word(vocabulary, after) for after in set(afters)}
    pairs = zip(np.split(leading.ids, bounds_of(leading.counts)[1:]), afters, strict=False)
    rows = [np.concatenate([before, [vocabulary.anchor_id], trailing[after]]) for before, after in pairs]
    ids = np.concatenate([np.empty(0, np.int64), *rows])
    bounds = bounds_of([len(row) for row in rows])
    own = np.isin(np.arange(len(ids)), bounds[:-1] + leading.counts)
    zeros = np.zeros(len(ids), np.int64)
    return Encoded(bounds, ids, own, start=zeros, end=zeros, shared=np.zeros_like(own), word=np.arange(len(ids)))


def _tokenize_after_word(vocabulary: Vocabulary, string: str) -> Ints:
    """Return the tokens of a string that follows a word. Alone, SentencePiece would put a space before it."""
    pieces = vocabulary.tokenize([f"a{string}"])
    merged = ((pieces.start == 0) & (pieces.end > 1)).any()
    return vocabulary.tokenize([string]).ids if merged else pieces.ids[pieces.start > 0]


def append_end_token(encoded: Encoded, end_id: int, lengths: Ints) -> tuple[Encoded, Bools]:
    """Add a token of no width after each text that has tokens. Also return a mask of the added tokens."""
    texts = np.unique(encoded.text[encoded.own])
    at = encoded.bounds[texts + 1]
    extended = Encoded(
        bounds=encoded.bounds + np.searchsorted(texts, np.arange(len(encoded.bounds))),
        ids=np.insert(encoded.ids, at, end_id),
        own=np.insert(encoded.own, at, True),
        start=np.insert(encoded.start, at, lengths[texts]),
        end=np.insert(encoded.end, at, lengths[texts]),
        shared=np.insert(encoded.shared, at, False),
        word=np.insert(encoded.word, at, encoded.word[at - 1]),
        sources=encoded.sources,
        prompts=encoded.prompts,
    )
    return extended, np.insert(np.zeros(len(encoded.ids), bool), at, True)


def strip_special_tokens(encoded: Encoded, prefix: tuple[int, ...], suffix: tuple[int, ...]) -> Encoded:
    """Remove the start and end tokens that a text already has, since a plan would add them once more."""
    first = encoded.bounds[:-1]
    stop = encoded.bounds[1:]
    kept = np.ones(len(encoded.ids), bool)
    for frame, at in ((prefix, first), (suffix, stop - len(suffix))):
        places = at[stop - first >= len(frame), None] + np.arange(len(frame))
        kept[places[(encoded.ids[places] == frame).all(1)]] = False
    arrays = {name: getattr(encoded, name)[kept] for name in ("ids", "own", "start", "end", "shared", "word")}
    return Encoded(bounds=bounds_of(kept)[encoded.bounds], sources=encoded.sources, prompts=encoded.prompts, **arrays)


def count_unknown(encoded: Encoded, vocabulary: Vocabulary, characters: Characters) -> Ints:
    """Count each text's unknown tokens, plus the characters other than whitespace that no token covers."""
    text = encoded.text[encoded.own]
    base = characters.base[text]
    start = encoded.start[encoded.own] + base
    end = encoded.end[encoded.own] + base
    dropped = characters.text_at(_uncovered(characters, start, end))
    # GPT-2's unknown token is its end token, which has no width.
    is_unknown = (encoded.ids == vocabulary.unknown_id) & (encoded.end > encoded.start)
    unknown = text[is_unknown[encoded.own]]
    return np.bincount(np.concatenate([unknown, dropped]), minlength=len(characters.lengths))


def _uncovered(characters: Characters, start: Ints, end: Ints) -> Ints:
    """Return the characters, other than whitespace, that are in none of the spans."""
    if (start[1:] < start[:-1]).any():
        start = np.sort(start)
        end = np.sort(end)
    reached = np.maximum.accumulate(np.append(0, end))
    resumed = np.append(start, len(characters.codes))
    gaps = np.flatnonzero(resumed > reached)
    places = ranges(reached[gaps], resumed[gaps] - reached[gaps])
    return places[~characters.is_space[places]]


def _include_combining_marks(characters: Characters, start: Ints, end: Ints) -> Ints:
    """Extend tokens over their accents. A normaliser that composes "e" and one reports the offsets of "e" alone."""
    stretched: dict[int, int] = {}  # a token's new end → the end that was reported
    for place in _uncovered(characters, start, end).tolist():
        character = characters.string[place]
        if unicodedata.category(character).startswith("M") or "\u1160" <= character <= "\u11ff":  # or a Hangul jamo
            stretched[place + 1] = stretched.pop(place, place)
    if not stretched:
        return end
    moved = np.arange(len(characters.codes))
    moved[list(stretched.values())] = list(stretched)
    return np.where(end > start, moved[end], end)


def assign_words_to_mask(encoded: Encoded, characters: Characters, parts: RegionSpans | None) -> tuple[Encoded, int]:
    """Number the words that a masked model hides: the tokenizer's, cut wherever the table of words cuts.

    Each token of a run that is no word, such as a DNA sequence, is hidden alone. The number of such runs is returned.
    """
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
