"""Which tokens a masked run analyses. A text's choice depends on the seed and on that text alone."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from logprobe.ragged import Bools, Ints

DRAWS = 10


def sample(texts: Sequence[str], bounds: Ints, eligible: Bools, share: float, seed: int) -> Ints:
    """The first ⌈share · n⌉ eligible tokens of each text's own random order, ascending."""
    chosen = [
        _shuffled(tokens, bits)[: _count(share, len(tokens))] for tokens, bits in _each(texts, bounds, eligible, seed)
    ]
    return np.sort(np.concatenate([np.empty(0, np.int64), *chosen]))


def draws(texts: Sequence[str], bounds: Ints, eligible: Bools, share: float, seed: int) -> tuple[Ints, Ints]:
    """(token, draw) pairs: ten draws of ⌈share · n⌉ tokens from each text.

    Draws are dealt from a shuffled deck, which is shuffled again when it runs out. Each draw is a uniform sample,
    and together they cover the text more evenly than independent ones would.
    """
    token, draw = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for tokens, bits in _each(texts, bounds, eligible, seed):
        size, deck, dealt = _count(share, len(tokens)), tokens, len(tokens)
        for number in range(DRAWS):
            if dealt >= len(tokens):
                deck, dealt = _shuffled(tokens, bits), 0
            token.append(deck.take(np.arange(dealt, dealt + size), mode="wrap"))
            draw.append(np.full(size, number))
            dealt += size
    return np.concatenate(token), np.concatenate(draw)


def _each(texts: Sequence[str], bounds: Ints, eligible: Bools, seed: int) -> Iterator[tuple[Ints, np.random.PCG64]]:
    for text, first, stop in zip(texts, bounds[:-1], bounds[1:], strict=True):
        tokens = first + np.flatnonzero(eligible[first:stop])
        if len(tokens):
            digest = hashlib.blake2b(f"{seed}:{text}".encode(), digest_size=16).digest()
            yield tokens, np.random.PCG64(int.from_bytes(digest))


def _shuffled(tokens: Ints, bits: np.random.PCG64) -> Ints:
    # NumPy keeps a bit generator's raw stream fixed between releases, but not its shuffles.
    return tokens[np.argsort(bits.random_raw(len(tokens)), kind="stable")]


def _count(share: float, n: int) -> int:
    return max(1, math.ceil(round(share * n, 9)))  # 0.07 × 100 is 7.000000000000001 in floating point
