"""Runs of unequal length, stored end to end in one array."""

from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]


def bounds_of(lengths: ArrayLike) -> Ints:
    """Where each run begins, and where the last ends: [2, 0, 3] → [0, 2, 2, 5]."""
    bounds = np.zeros(np.size(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=bounds[1:])
    return bounds


def owners(lengths: Ints) -> Ints:
    """The run that each element is in: [2, 0, 3] → [0, 0, 2, 2, 2]."""
    return np.repeat(np.arange(len(lengths)), lengths)


def ranges(starts: Ints | int, lengths: Ints) -> Ints:
    """The concatenation of range(start, start + length): [5, 1], [2, 3] → [5, 6, 1, 2, 3]."""
    bounds = bounds_of(lengths)
    places = np.repeat(starts - bounds[:-1], lengths)
    places += np.arange(bounds[-1])
    return places


def changes(*keys: Ints | Bools) -> Bools:
    """True at the first element, and wherever any key differs from the element before."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def selecting(chosen: Bools) -> Bools | slice:
    """An index for the chosen elements, which copies nothing if they are all."""
    return slice(None) if chosen.all() else chosen


def numbered(items: Iterable[Hashable]) -> Ints:
    """Return a number for each item, which its copies share."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int64)
