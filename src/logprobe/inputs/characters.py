"""Many texts as one array of characters, so that offsets are worked on with array operations."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from logprobe.core.arrays import Bools, Ints, bounds_of, ranges

_IS_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])  # U+3000 is the last space


class Characters:
    """Text i lies at `string[base[i]:base[i] + lengths[i]]`. A line break follows each, so no word joins two."""

    def __init__(self, texts: Sequence[str], spacers: Ints | None = None, surplus: Ints | None = None) -> None:
        """`spacers` are the places of characters that we put between a text's turns, and that count for nothing.

        `surplus` has a place once for each byte that its character has too many, as U+FFFD has for a stray byte.
        """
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
        """As strings, gathered without making a Python object for each."""
        first = self._bytes_before(start)
        last = self._bytes_before(end)
        edges = np.column_stack([first, last]).ravel()
        if (edges[1:] >= edges[:-1]).all() and len(edges):  # then they are every other stretch of the string
            return _strings(edges, self._octets).take(np.arange(0, len(edges), 2))
        return _strings(bounds_of(last - first), np.frombuffer(self._octets, np.uint8)[ranges(first, last - first)])

    def count_solid(self, start: Ints, end: Ints) -> Ints:
        """How many characters of each span are not whitespace."""
        return self._solid_before[end] - self._solid_before[start]

    def count_bytes(self, start: Ints, end: Ints) -> Ints:
        """The length of each span in UTF-8."""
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
        """The characters that take several bytes, and how many bytes the first n of them add."""
        places = np.flatnonzero(self.codes > 0x7F)
        return places, bounds_of(1 + (self.codes[places] > 0x7FF) + (self.codes[places] > 0xFFFF))


def _count_in(places: Ints, start: Ints, end: Ints) -> Ints | int:
    return np.searchsorted(places, end) - np.searchsorted(places, start) if len(places) else 0


def _strings(edges: Ints, octets: object) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(octets))
