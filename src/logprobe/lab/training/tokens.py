"""Tokenized texts, memory-mapped from files without a name."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from logprobe.core.arrays import Bools, Ints, bounds_of, owners
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.lab.training.unnamed import mapped, unnamed_file

Item = TypeVar("Item")

_PIECE = 1 << 16  # characters of a long text that are tokenized as one string
_MARGIN = 256  # more on either side, so that the tokens at a cut are those of the whole text
_CHARACTERS_AT_ONCE = 1 << 18
_TOKENS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Tokens:
    """Sequence s is `ids[bounds[s]:bounds[s + 1]]`, without start tokens. An end token is there only after answers."""

    ids: NDArray[Any]
    bounds: Ints
    answers: Ints | None = None  # where each begins and stops in `ids`, by turns. Without them every token is learned
    starts: Bools | None = None  # with answers: whether the start tokens go before each sequence

    @property
    def n_learned(self) -> int:
        if self.answers is None:
            return len(self.ids)
        return int(np.diff(self.answers)[::2].sum())

    @property
    def has_prompt(self) -> Bools:
        """Whether each sequence has more before its first answer than a token to predict from."""
        starts = self.bounds[:-1]
        if self.answers is None:
            return np.zeros(len(starts), bool)
        begins = self.answers[::2]
        return np.asarray(begins[np.searchsorted(begins, starts)] > starts + 1)

    def is_learned(self, places: Ints) -> Bools:
        if self.answers is None:
            return np.ones(len(places), bool)
        return np.asarray(np.searchsorted(self.answers, places, "right") % 2 == 1)

    def places_of(self, numbers: Ints) -> Ints:
        """Where in `ids` the learned tokens with these numbers are."""
        if self.answers is None:
            return numbers
        before = bounds_of(np.diff(self.answers)[::2])
        answer = np.searchsorted(before, numbers, "right") - 1
        return self.answers[2 * answer] + numbers - before[answer]

    def counts(self, size: int) -> Ints:
        """How often each id is learned."""
        counts = np.zeros(size, np.int64)
        for start in range(0, len(self.ids), _TOKENS_AT_ONCE):
            ids = self.ids[start : start + _TOKENS_AT_ONCE]
            if self.answers is not None:
                ids = ids[self.is_learned(start + np.arange(len(ids)))]
            counts += np.bincount(ids, minlength=size)
        return counts


def write_tokens(texts: Iterable[str], vocabulary: Vocabulary, folder: Path, markers: bool = False) -> Tokens:
    """Tokenize the texts onto the folder's disk."""
    if markers:
        texts = (without_start(text, vocabulary) for text in texts)
    written = 0
    with unnamed_file(folder) as ids, unnamed_file(folder) as bounds:
        bounds.write(np.zeros(1, "<i8").tobytes())
        for batch in in_batches(_pieces(texts), lambda piece: len(piece[0])):
            strings, first, stop, ends_text = zip(*batch, strict=True)
            pieces = vocabulary.tokenize(list(strings), markers)
            piece = owners(pieces.counts)
            last = np.array(ends_text)
            before_stop = (pieces.start < np.array(stop)[piece]) | last[piece]
            kept = (pieces.start >= np.array(first)[piece]) & before_stop
            ends = written + np.cumsum(np.bincount(piece[kept], minlength=len(batch)))
            ids.write(pieces.ids[kept].astype(id_type(vocabulary)).tobytes())
            bounds.write(ends[last].astype("<i8").tobytes())
            written = int(ends[-1])
        return Tokens(mapped(ids, id_type(vocabulary)), mapped(bounds, "<i8"))


def without_start(text: str, vocabulary: Vocabulary) -> str:
    """Remove the start tokens that a template has typed before a text, since each sequence gets them anyway."""
    return text.removeprefix("".join(vocabulary.tokenizer.convert_ids_to_tokens(list(vocabulary.start_ids))))


def id_type(vocabulary: Vocabulary) -> str:
    return "<u2" if vocabulary.size <= 1 << 16 else "<u4"


def in_batches(items: Iterable[Item], n_characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    """As many as are tokenized at once."""
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += n_characters(item)
        if size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _pieces(texts: Iterable[str]) -> Iterator[tuple[str, int, int, bool]]:
    """(A piece with its margins, where the piece itself starts and stops, whether its text ends there)."""
    for text in texts:
        for start in range(0, len(text), _PIECE):
            lead = min(start, _MARGIN)
            stop = start + _PIECE
            yield text[start - lead : stop + _MARGIN], lead, lead + _PIECE, stop >= len(text)
