"""Tokenized texts, memory-mapped from a folder."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logprobe.errors import LogprobeError, first_line
from logprobe.ragged import Ints, owners
from logprobe.tokens.vocabulary import Vocabulary

_PIECE = 1 << 16  # characters of a long text that are tokenized as one string
_MARGIN = 256  # more on either side, so that the tokens at a cut are those of the whole text
_CHARACTERS_AT_ONCE = 1 << 18
_TOKENS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Tokens:
    """Text t is `ids[bounds[t]:bounds[t + 1]]`, without any start or end token."""

    ids: NDArray[Any]
    bounds: Ints

    def counts(self, size: int) -> Ints:
        """How often each id occurs."""
        counts = np.zeros(size, np.int64)
        for start in range(0, len(self.ids), _TOKENS_AT_ONCE):
            counts += np.bincount(self.ids[start : start + _TOKENS_AT_ONCE], minlength=size)
        return counts


def write_tokens(texts: Iterable[str], vocabulary: Vocabulary, stem: Path) -> int:
    """Write stem.ids and stem.bounds, and say how many tokens there are."""
    written = 0
    with stem.with_suffix(".ids").open("wb") as ids, stem.with_suffix(".bounds").open("wb") as bounds:
        bounds.write(np.zeros(1, "<i8").tobytes())
        for batch in _batches(texts):
            strings, first, stop, ends_text = zip(*batch, strict=True)
            pieces = vocabulary.tokenize(list(strings))
            piece = owners(pieces.counts)
            last = np.array(ends_text)
            before_stop = (pieces.start < np.array(stop)[piece]) | last[piece]
            kept = (pieces.start >= np.array(first)[piece]) & before_stop
            ends = written + np.cumsum(np.bincount(piece[kept], minlength=len(batch)))
            ids.write(pieces.ids[kept].astype(_id_type(vocabulary)).tobytes())
            bounds.write(ends[last].astype("<i8").tobytes())
            written = int(ends[-1])
    return written


def open_tokens(vocabulary: Vocabulary, stem: Path) -> Tokens:
    try:
        ids = np.memmap(stem.with_suffix(".ids"), _id_type(vocabulary), "r")
        bounds = np.memmap(stem.with_suffix(".bounds"), "<i8", "r")
        if bounds[-1] != len(ids):
            raise ValueError("a file is cut short")
    except (OSError, ValueError) as error:
        raise LogprobeError(
            f"The tokens in {stem.parent} are damaged ({first_line(error)}). Delete that folder, and run again."
        ) from error
    return Tokens(ids, bounds)


def _id_type(vocabulary: Vocabulary) -> str:
    return "<u2" if vocabulary.size <= 1 << 16 else "<u4"


def _batches(texts: Iterable[str]) -> Iterator[list[tuple[str, int, int, bool]]]:
    """Lists of (a piece with its margins, where the piece itself starts and stops, whether its text ends there)."""
    batch = []
    size = 0
    for text in texts:
        for start in range(0, len(text), _PIECE):
            lead = min(start, _MARGIN)
            stop = start + _PIECE
            batch.append((text[start - lead : stop + _MARGIN], lead, lead + _PIECE, stop >= len(text)))
            size += len(batch[-1][0])
            if size >= _CHARACTERS_AT_ONCE:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch
