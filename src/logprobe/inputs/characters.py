"""Many texts as one array of characters, so that offsets are worked on with array operations."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from logprobe.core.arrays import Bools, Ints, bounds_of, ranges

_IS_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])  # U+3000 is the last space
_REPLACEMENT = "\ufffd".encode()
_LONGEST_CHARACTER = 4  # bytes
_DROPPED = rb"[\x00-\x20\x7f\xf1-\xf4]*?"  # what a vocabulary may lack, or a marker swallow


class Characters:
    """Texts end to end. Text i lies at `string[base[i]:base[i] + lengths[i]]`, and a line break follows it.

    Args:
        spacers: The places of characters that we put between a text's turns, and that count for nothing.
        surplus: A place once for each byte that its character has too many, as U+FFFD has for a stray byte.
    """

    def __init__(self, texts: Sequence[str], spacers: Ints | None = None, surplus: Ints | None = None) -> None:
        self._spacers = np.empty(0, np.int64) if spacers is None else spacers
        self._surplus = self._spacers if surplus is None else np.sort(np.append(self._spacers, surplus))
        self.string = "\n".join([*texts, ""])
        self.lengths: Ints = np.fromiter(map(len, texts), np.int64, len(texts))
        self.base = bounds_of(self.lengths + 1)[:-1]
        self.codes = np.frombuffer(self.string.encode("utf-32-le"), np.uint32)
        self.is_space: Bools = _IS_SPACE.take(self.codes, mode="clip")

    def text_at(self, places: Ints) -> Ints:
        return np.searchsorted(self.base, places, "right") - 1

    def slices(self, start: Ints, end: Ints) -> pa.Array:
        """Return the spans as strings, without making a Python object for each."""
        first = self._bytes_before(start)
        last = self._bytes_before(end)
        edges = np.column_stack([first, last]).ravel()
        if (edges[1:] >= edges[:-1]).all() and len(edges):  # then they are every other stretch of the string
            return _strings(edges, self._octets).take(np.arange(0, len(edges), 2))
        return _strings(bounds_of(last - first), np.frombuffer(self._octets, np.uint8)[ranges(first, last - first)])

    def count_solid(self, start: Ints, end: Ints) -> Ints:
        """Return how many characters of each span are not whitespace."""
        return self._solid_before[end] - self._solid_before[start]

    def count_bytes(self, start: Ints, end: Ints) -> Ints:
        """Return the length of each span in UTF-8."""
        return self._bytes_before(end) - self._bytes_before(start) - _count_in(self._surplus, start, end)

    def count_characters(self, start: Ints, end: Ints) -> Ints:
        return end - start - _count_in(self._spacers, start, end)

    def _bytes_before(self, places: Ints) -> Ints:
        if self.string.isascii():
            return places
        wide, extra = self._wide
        return places + extra[np.searchsorted(wide, places)]

    @cached_property
    def _solid_before(self) -> Ints:
        return bounds_of(~self.is_space)

    @cached_property
    def _octets(self) -> bytes:
        return self.string.encode()

    @cached_property
    def _wide(self) -> tuple[Ints, Ints]:
        """Return the characters that take several bytes, and how many bytes the first n of them add."""
        places = np.flatnonzero(self.codes > 0x7F)
        return places, bounds_of(1 + (self.codes[places] > 0x7FF) + (self.codes[places] > 0xFFFF))


def _count_in(places: Ints, start: Ints, end: Ints) -> Ints | int:
    return np.searchsorted(places, end) - np.searchsorted(places, start) if len(places) else 0


def _strings(edges: Ints, octets: object) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(octets))


# Where tokens lie in a text, from their bytes alone


def spans_of_bytes(pieces: Sequence[bytes]) -> Ints:
    """Return the start and end [tokens, 2] of each token's bytes in the text that they spell.

    A part of a character gets all of it. Bytes that make no character count as `decode(errors="replace")` counts them.
    """
    edges = bounds_of(list(map(len, pieces)))
    return _in_characters(b"".join(pieces), edges[:-1], edges[1:])


def surplus_bytes(texts: Sequence[str], n_bytes: Sequence[int]) -> Ints:
    """Return the `surplus` of `Characters` for texts that were decoded from so many bytes, some of them stray.

    A U+FFFD stands for one to three bytes. Most stand for one, so the surplus is taken from the first ones.
    """
    places = [np.empty(0, np.int64)]
    base = 0
    for text, size in zip(texts, n_bytes, strict=True):
        if "\ufffd" in text:
            stand_ins = np.array([found.start() for found in re.finditer("\ufffd", text)], np.int64)
            places.append(base + np.repeat(stand_ins, 2)[: max(0, len(text.encode()) - size)])
        base += len(text) + 1
    return np.concatenate(places)


def spans_in(text: str, pieces: Sequence[bytes]) -> Ints:
    """Return the tokens' spans in a given text. A tokenizer may add a space, drop bytes or put a stand-in."""
    octets = text.encode()
    spelled = b"".join(pieces)
    if spelled in (octets, b" " + octets):
        edges = (bounds_of(list(map(len, pieces))) - len(spelled) + len(octets)).clip(min=0)
        return _in_characters(octets, edges[:-1], edges[1:])
    spans = []
    at = 0
    for piece in pieces:
        start, at = _next_span(octets, at, piece)
        spans.append((start, at))
    first, stop = np.array(spans, np.int64).reshape(-1, 2).T
    return _in_characters(octets, first, stop)


def _next_span(octets: bytes, at: int, piece: bytes) -> tuple[int, int]:
    for typed in (piece, piece.replace(b" ", "▁".encode()), piece.removeprefix(b" ")):
        if octets.startswith(typed, at):
            return at, at + len(typed)
    spread = _DROPPED.join(re.escape(bytes([each])) for each in piece)
    if found := re.compile(_DROPPED + b"(" + spread + b")").match(octets, at):
        return found.span(1)
    if (start := octets.find(piece, at, at + len(piece) + _LONGEST_CHARACTER)) >= 0:
        return start, start + len(piece)
    character = octets[at : at + _LONGEST_CHARACTER].decode(errors="ignore")[:1]  # the piece stands for that
    return at, at + len(character.encode())


def _in_characters(octets: bytes, first: Ints, stop: Ints) -> Ints:
    opens = _opens_character(octets)
    before = bounds_of(opens)  # how many characters begin before each byte
    return np.column_stack([before[first] - ~np.append(opens, True)[first], before[stop]])


def _opens_character(octets: bytes) -> np.ndarray:
    opens = np.frombuffer(octets, np.uint8) & 0xC0 != 0x80
    if _REPLACEMENT not in octets.decode(errors="replace").encode():
        return opens
    at = 0
    while at < len(octets):
        try:
            octets[at : at + 4].decode()
            at += 4
        except UnicodeDecodeError as error:
            if error.start == 0:
                opens[at] = True
            at += error.start or error.end
    return opens
