"""Finding the examples and passages that two sets of texts share, by their hashes."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from logprobe.core.arrays import Bools, Ints
from logprobe.inputs.conversations import Conversation
from logprobe.lab.training.examples import Example, length_of, strings_within
from logprobe.lab.training.tokens import in_batches

Hashes = NDArray[np.uint64]

_SHORTEST_LINE = 12  # characters: a shorter one is a word or a phrase, which any two texts may share
_SENTENCE_ENDS = list(map(ord, ".!?"))
_BLOCK = 1 << 18  # characters that are hashed at once
_BASE = 0x9E3779B97F4A7C15  # of the polynomial hash. It is odd, so it has an inverse modulo 2**64


def key_of(example: Example) -> int:
    """Return a hash that examples share if they differ only in case, whitespace and system messages."""
    if isinstance(example, Conversation):
        example = Conversation([message for message in example.messages if message["role"] != "system"])
    text = "".join("".join(strings_within(example)).casefold().split())
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class Shingles:
    """The passages that are compared: a plain text's lines, sentences and stretches of `length`, in any case."""

    length: int
    one_in: int  # of a large input, a sample of the stretches is compared, which is drawn by hash

    def shared(self, few: Iterable[Example], many: Iterable[Example]) -> Hashes:
        """Return the sorted hashes of the passages that both hold. Only those of `few` are kept in memory."""
        own = np.unique(np.concatenate([np.zeros(0, np.uint64), *self._hashes(few)]))
        found = np.zeros(len(own), bool)
        for hashes in self._hashes(many if len(own) else []):
            hashes.sort()  # which makes the search several times faster
            found[np.searchsorted(own, hashes[_among(hashes, own)])] = True
        return own[found]

    def marked(self, examples: Iterable[Example], wanted: Hashes) -> Iterator[tuple[Example, Bools]]:
        """Yield each example, and for each character of a plain text whether it is in one of those passages."""
        for batch in in_batches(examples, length_of):
            text = _joined(batch)
            is_marked = np.zeros(len(text) + 1, bool)
            for at, starts, stops, hashes in self._blocks(text if len(wanted) else ""):
                hit = _among(hashes, wanted)
                size = min(_BLOCK + self.length, len(text) - at) + 1
                depth = np.bincount(starts[hit], minlength=size) - np.bincount(stops[hit], minlength=size)
                is_marked[at : at + size] |= depth.cumsum() > 0
            at = 0
            for example in batch:
                size = len(example) if isinstance(example, str) else 0
                yield example, is_marked[at : at + size]
                at += size + 1

    def _hashes(self, examples: Iterable[Example]) -> Iterator[Hashes]:
        for batch in in_batches(examples, length_of):
            yield from (hashes for *_, hashes in self._blocks(_joined(batch)))

    def _blocks(self, text: str) -> Iterator[tuple[int, Ints, Ints, Hashes]]:
        """Yield each block's place in the text, where its passages start and stop in it, and their hashes."""
        powers, inverses = _powers(_BLOCK + self.length)
        for at in range(0, len(text), _BLOCK):
            block = text[at : at + _BLOCK + self.length].replace("İ", "i").lower()  # İ alone would become two
            codes = np.frombuffer(block.encode("utf-32-le"), "<u4")
            sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(codes * powers[: len(codes)], dtype=np.uint64)])
            is_end = codes == ord("\n")
            is_end[1:] |= (codes[1:] == ord(" ")) & np.isin(codes[:-1], _SENTENCE_ENDS)
            ends = np.concatenate([[-1], np.flatnonzero(is_end), [len(codes)]])
            is_line = np.diff(ends) > _SHORTEST_LINE
            starts, stops = ends[:-1][is_line] + 1, ends[1:][is_line]
            yield at, starts, stops, (sums[stops] - sums[starts]) * inverses[starts]
            n = max(0, len(sums) - self.length)
            hashes = (sums[self.length :] - sums[:n]) * inverses[:n]
            starts = np.flatnonzero(hashes <= (2**64 - 1) // self.one_in)
            yield at, starts, starts + self.length, hashes[starts]


def _joined(batch: list[Example]) -> str:
    return "\n".join(example if isinstance(example, str) else "" for example in batch)


def _among(hashes: Hashes, known: Hashes) -> Bools:
    return np.asarray(known.take(np.searchsorted(known, hashes), mode="clip") == hashes)


@cache
def _powers(n: int) -> tuple[Hashes, Hashes]:
    """Return the first powers of the base and of its inverse, modulo 2**64."""
    powers, inverses = (np.full(n, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64)))
    return powers, inverses * np.uint64(_BASE)
